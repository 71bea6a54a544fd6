"""Which of a node's GPUs each TensorFlow or JAX process is given."""

import re

import pytest


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [
        ("--framework tensorflow", "CUDA_VISIBLE_DEVICES", ["0,1,2,3"]),
        ("--framework tensorflow --procs 2", "CUDA_VISIBLE_DEVICES", ["0,1", "2,3"]),
        ("--framework jax", "JAX_LOCAL_DEVICE_IDS", ["0", "1", "2", "3"]),
        ("--framework jax --procs 1", "JAX_LOCAL_DEVICE_IDS", ["0,1,2,3"]),
    ],
)
def test_processes_divide_the_gpus_among_them(trio, options, variable, expected):
    shown = trio.gang("run", "--dry-run", "--gpus", 4, *options.split(), "true").stdout

    assert re.findall(rf"{variable}=(\S*)", shown) == expected
