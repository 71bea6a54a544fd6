"""Whether every rank has the same weights."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections import Counter
from contextlib import nullcontext
from typing import Any, Dict, Tuple

from gangrun.worker.identity import info

_MOST_NAMED = 5
_Digests = Dict[Tuple[str, Tuple[int, ...]], bytes]
"""By name and shard. A tensor that is not sharded has the shard `()`."""


def check_sync(model: Any, *, group: Any = None, buffers: bool = False) -> None:
    """Raises RuntimeError on every rank unless the model's parameters are the same on all, bit for bit.

    It is a collective: every rank of `group` (default: all) must call it. The error names the ranks and
    parameters that differ. `buffers` compares those too; BatchNorm's rightly differ during training.
    In a gang of one it does nothing.
    """
    difference = find_difference(model, group, buffers)
    if difference:
        raise RuntimeError(f"The weights are out of sync: {difference}.")


def find_difference(model: Any, group: Any = None, buffers: bool = False) -> str | None:
    import torch
    import torch.distributed as dist

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"check_sync needs a torch.nn.Module, not a {type(model).__name__}.")
    if not (dist.is_available() and dist.is_initialized()):
        if info().world_size > 1:
            raise RuntimeError("check_sync needs a process group: call init_process_group() first.")
        return None
    size = dist.get_world_size(group)
    if size == 1:
        return None
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    tensors = [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
    digests: _Digests = {(name, _shard_of(tensor)): _digest(tensor) for name, tensor in tensors}
    gpu = next((tensor.device for _, tensor in tensors if tensor.is_cuda), None)

    def gather(value: object) -> list[Any]:
        everyone: list[Any] = [None] * size
        # NCCL would otherwise put every rank's object on GPU 0, in a script that never called set_device.
        with nullcontext() if gpu is None else torch.cuda.device(gpu):
            dist.all_gather_object(everyone, value, group=group)
        return everyone

    if len(set(gather(hashlib.sha256(repr(digests).encode()).digest()))) == 1 and digests:
        return None
    node = os.environ.get("GANG_NODE_NAME")
    return _compare(gather((f"rank {dist.get_rank()}" + (f" on {node}" if node else ""), digests)))


def _shard_of(tensor: Any) -> tuple[int, ...]:
    """Of a DTensor, only ranks that hold the same shard can be compared."""
    if not hasattr(tensor, "placements"):
        return ()
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or ())
    return tuple(index for placement, index in places if not placement.is_replicate())


def _digest(tensor: Any) -> bytes:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    flat = tensor.cpu().contiguous()
    digest = hashlib.sha256(f"{flat.dtype} {tuple(flat.shape)}".encode())
    # Straight from memory, since NumPy may be absent and has no bfloat16.
    size = flat.numel() * flat.element_size()
    if size:
        digest.update((ctypes.c_char * size).from_address(flat.data_ptr()))
    return digest.digest()[:16]


def _compare(ranks: list[tuple[str, _Digests]]) -> str | None:
    """The most common value counts as right; in a tie, that of the lowest rank."""
    odd: dict[str, list[str]] = {}
    references: dict[str, str] = {}
    compared = False
    for key in dict.fromkeys(key for _, digests in ranks for key in digests):
        name, shard = key
        values = {who: digests.get(key) for who, digests in ranks if key in digests or not shard}
        compared |= len(values) > 1
        usual = Counter(values.values()).most_common(1)[0][0]
        reference = next(who for who, value in values.items() if value == usual)
        for who, value in values.items():
            if value != usual:
                odd.setdefault(who, []).append(name)
                references.setdefault(who, reference)
    if not compared:
        raise ValueError(
            "check_sync has nothing to compare: no two ranks hold the same parameter or shard of this model."
        )
    findings = [f"{who} differs from {references[who]} in {_some(names)}" for who, names in odd.items()]
    return _some(findings, "; ") or None


def _some(words: list[str], separator: str = ", ") -> str:
    more = len(words) - _MOST_NAMED
    return separator.join(words[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
