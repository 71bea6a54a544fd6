"""Softmax regression on scikit-learn's handwritten digits, as one JAX program over every process's rows.

gang run -N 2 jax_digits.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

jax.distributed.initialize()
rank, size = jax.process_index(), jax.process_count()
images, labels = load_digits(return_X_y=True)
images, labels = images[:1680].astype("float32") / 16, labels[:1680]  # divides evenly among up to 8

by_row = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
own_x, own_y = images[rank::size], np.eye(10, dtype="float32")[labels[rank::size]]
x, y = (jax.make_array_from_process_local_data(by_row, own) for own in (own_x, own_y))


@jax.jit
def step(weights, x, y):
    return weights - jax.grad(lambda w: -(jax.nn.log_softmax(x @ w) * y).sum(1).mean())(weights)


weights = jnp.zeros((64, 10))
for _ in range(100):
    weights = step(weights, x, y).block_until_ready()

weights = np.asarray(weights)
accuracy = ((images @ weights).argmax(1) == labels).mean()
print(f"shard {rank}: {len(own_x)} rows, accuracy {accuracy:.4f}, norm {np.linalg.norm(weights):.6f}")
