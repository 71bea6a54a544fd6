"""Proof that the ranks of a PyTorch example trained one model between them."""

import functools
import re
import subprocess
import sys

import pytest

from support.cluster import EXAMPLES

IMAGES, EPOCHS, BATCH = 1440, 8, 96
STEPS = EPOCHS * IMAGES // BATCH
_REPORT = re.compile(r"rank (\d+) of (\d+) saw (\d+) images: test loss ([\d.]+), accuracy ([\d.]+)")
_ONE_PROCESS = """
import torch
from digits_task import *
network = Network()
for images, labels in list(torch.utils.data.DataLoader(TRAIN, BATCH)) * EPOCHS:
    network.zero_grad()
    network(images, labels)["loss"].backward()
    for parameter in network.parameters():
        parameter.data -= LEARNING_RATE * parameter.grad
report(network, 0, 1)
"""


@functools.cache
def _loss_of_one_process():
    command = [sys.executable, "-B", "-c", _ONE_PROCESS]
    return float(_REPORT.search(subprocess.check_output(command, cwd=EXAMPLES / "frameworks", text=True))[4])


def assert_one_model(lines, ranks, steps=STEPS):
    """Each rank saw only its share of `steps` batches, yet has the model that the whole data gives."""
    reports = sorted(found.groups() for line in lines if (found := _REPORT.search(line)))
    share = str(steps * BATCH // ranks)
    assert [report[:3] for report in reports] == [(str(r), str(ranks), share) for r in range(ranks)], lines
    for *_, loss, accuracy in reports:
        assert float(loss) == pytest.approx(_loss_of_one_process(), abs=2e-5)
        assert float(accuracy) > 0.85
