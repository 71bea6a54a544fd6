"""A Keras 3 model on scikit-learn's handwritten digits, under MultiWorkerMirroredStrategy.

Keras 3's `fit` fails under that strategy, so this has a training loop of its own.

gang run -N 2 tensorflow_digits.py
"""

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

strategy = tf.distribute.MultiWorkerMirroredStrategy()
images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16

with strategy.scope():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, kernel_initializer="zeros")])
    optimizer = keras.optimizers.SGD(1.0)
    optimizer.build(model.trainable_variables)


def own_rows(replica):
    own = slice(replica.replica_id_in_sync_group, None, replica.num_replicas_in_sync)
    return tf.constant(images[own]), tf.constant(labels[own])


def replica_step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=len(images))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


rows = strategy.experimental_distribute_values_from_function(own_rows)
step = tf.function(lambda: strategy.run(replica_step, rows))
for _ in range(100):
    step()

rank, own = strategy.cluster_resolver.task_id or 0, strategy.experimental_local_results(rows)[0][0]
accuracy = (np.argmax(model(images), 1) == labels).mean()
norm = np.linalg.norm(model.get_weights()[0])
print(f"shard {rank}: {len(own)} rows, accuracy {accuracy:.4f}, norm {norm:.6f}")
