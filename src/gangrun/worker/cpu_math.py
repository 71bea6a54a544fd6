"""Keeps a fault in torch's CPU math from changing the result of a restart."""

import sys


def initialize() -> None:
    """Call it after torch is imported, and before the first step.

    MKL chooses its kernels in a process's first `sqrt`, `exp`, `tanh` or the like. If several threads make
    that call, one may get a kernel with a relative error of 3e-4. A call with one element uses one thread.
    """
    torch = sys.modules["torch"]
    if torch.get_num_threads() > 1:
        torch.ones(1, dtype=torch.float32, device="cpu").sqrt()
