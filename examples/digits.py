"""Plain DistributedDataParallel on scikit-learn's handwritten digits. It knows nothing of gangrun.

gang run -N 2 digits.py
"""

import hashlib

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 20
BATCH = 64


def train() -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)

    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = TensorDataset(train_x, train_y)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=max(1, BATCH // world_size), sampler=sampler)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        if rank == 0 and epoch % 5 == 4:
            print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

    with torch.no_grad():
        accuracy = (network(test_x).argmax(1) == test_y).float().mean().item()
        weights = nn.utils.parameters_to_vector(network.parameters()).numpy().tobytes()
    print(f"test accuracy {accuracy:.4f}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
    if rank == 0:
        torch.save(network.state_dict(), "model.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
