"""The data and network that the PyTorch examples share.

Every step takes the same BATCH images however many ranks share them, so all examples reach the same model.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

EPOCHS = 8
BATCH = 96
LEARNING_RATE = 0.3

_images, _labels = load_digits(return_X_y=True)
_images, _labels = torch.tensor(_images / 16, dtype=torch.float32), torch.tensor(_labels)
TRAIN = TensorDataset(_images[:1440], _labels[:1440])
TEST = _images[1440:], _labels[1440:]


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
        self.images_seen = 0

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.images_seen += len(images) if self.training else 0
        logits = self.layers(images)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def report(network: Network, rank: int, ranks: int) -> None:
    images, labels = (tensor.to(next(network.parameters()).device) for tensor in TEST)
    with torch.no_grad():
        result = network.eval()(images, labels)
    accuracy = (result["logits"].argmax(1) == labels).float().mean()
    print(
        f"rank {rank} of {ranks} saw {network.images_seen} images: "
        f"test loss {result['loss']:.6f}, accuracy {accuracy:.3f}"
    )
