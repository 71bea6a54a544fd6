"""Softmax regression on scikit-learn's handwritten digits, with Horovod and PyTorch.

gang run -N 2 --procs 2 horovod_digits.py
"""

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits

hvd.init()
images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
x, y = images[hvd.rank() :: hvd.size()], labels[hvd.rank() :: hvd.size()]

torch.manual_seed(hvd.rank())
model = torch.nn.Linear(64, 10)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=1.0), model.named_parameters(), op=hvd.Sum
)
for _ in range(100):
    optimizer.zero_grad()
    (torch.nn.functional.cross_entropy(model(x), y, reduction="sum") / len(images)).backward()
    optimizer.step()

accuracy = (model(images).argmax(1) == labels).float().mean()
print(f"shard {hvd.rank()}: {len(x)} rows, accuracy {accuracy:.4f}, norm {model.weight.norm():.6f}")
