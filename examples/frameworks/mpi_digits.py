"""Softmax regression on scikit-learn's handwritten digits, with gradients summed by MPI.

gang run -N 2 --procs 2 mpirun python mpi_digits.py
"""

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

world = MPI.COMM_WORLD
images, labels = load_digits(return_X_y=True)
images = images / 16
x, y = images[world.rank :: world.size], np.eye(10)[labels[world.rank :: world.size]]

weights = np.zeros((64, 10))
for _ in range(100):
    scores = np.exp(x @ weights)
    gradient = x.T @ (scores / scores.sum(1, keepdims=True) - y)
    world.Allreduce(MPI.IN_PLACE, gradient)
    weights -= gradient / len(images)

accuracy = ((images @ weights).argmax(1) == labels).mean()
print(f"shard {world.rank}: {len(x)} rows, accuracy {accuracy:.4f}, norm {np.linalg.norm(weights):.6f}")
