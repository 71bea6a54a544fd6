"""The state of a PyTorch loop that no `state_dict` has: accumulated gradients, and DDP's buckets."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Callable, Iterable

from gangrun.worker import cpu_math
from gangrun.worker.snapshots.values import is_instance

LARGE_BYTES = 1 << 16
"""Smaller tensors are not worth sharing between ranks."""
_OTHER_REDUCERS = (
    *("find_unused_parameters", "static_graph", "mixed_precision"),
    *("_comm_hooks", "_delay_all_reduce_params", "_use_python_reducer"),
)
"""With any of these, DDP never regroups its gradients, or an extra backward pass would disturb it."""


def is_ddp(value: object) -> bool:
    return is_instance(value, "torch.nn.parallel", "DistributedDataParallel")


def unwrap(value: Any) -> list[Any]:
    """The value and what it wraps, outermost first. The state is taken from the last one."""
    if is_ddp(value):
        return [value, *unwrap(value.module)]
    if is_instance(value, "torch._dynamo.eval_frame", "OptimizedModule"):
        return [value, *unwrap(value._orig_mod)]
    return [value]


class ShardedOptimizer:
    """This rank's part of a `ZeroRedundancyOptimizer`, whose own `state_dict` needs a collective."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        groups = [{**group, "params": None} for group in self._optimizer.param_groups]
        return {"shard": self._optimizer.optim.state_dict(), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.optim.load_state_dict(state["shard"])
        for group, saved in zip(self._optimizer.param_groups, state["groups"]):
            group.update(saved, params=group["params"])


class TorchTraining:
    """Watches the registered modules and optimizers. With none, it does nothing and needs no torch."""

    def __init__(self, values: list[Any], nearby: Iterable[Any], world_size: int) -> None:
        """`nearby` are the caller's variables, which may hold the DDP wrapper of a registered module."""
        layers = [layer for value in values for layer in unwrap(value)]
        self._modules = [layer for layer in layers if is_instance(layer, "torch.nn", "Module")]
        # Accelerate and Fabric wrap the real optimizer.
        optimizers = (getattr(value, "optimizer", value) for value in values if _is_optimizer(value))
        self.optimizers = [optimizer for optimizer in optimizers if _is_optimizer(optimizer)]
        self._stepped: set[int] = set()
        self._hooked = [each for each in self.optimizers if hasattr(each, "_optimizer_step_post_hooks")]
        self._hooks = [
            optimizer.register_step_post_hook(lambda stepped, *_: self._stepped.add(id(stepped)))
            for optimizer in self._hooked
        ]
        optimized = {id(parameter) for optimizer in self.optimizers for parameter in _parameters(optimizer)}
        in_modules = {id(p): p for module in self._modules for p in module.parameters() if p.requires_grad}
        self._not_optimized = [parameter for key, parameter in in_modules.items() if key not in optimized]
        self._replicated = [p for ddp in filter(is_ddp, layers) for p in _replicated_in(ddp, world_size)]
        outer = [layer for value in nearby if _is_module(value) for layer in unwrap(value)]
        wrappers = {id(ddp): ddp for ddp in filter(is_ddp, layers + outer)}.values()
        self._buckets = [
            _Buckets(ddp) for ddp in wrappers if any(id(p) in in_modules for p in ddp.parameters())
        ]
        self._gpu = next((p.device for p in self.parameters() if getattr(p, "is_cuda", False)), None)
        if self._modules or self.optimizers:
            cpu_math.initialize()

    def on_own_gpu(self) -> AbstractContextManager[Any]:
        """Makes the model's GPU the current one, because a script need not call `set_device`."""
        return sys.modules["torch"].cuda.device(self._gpu) if self._gpu else nullcontext()

    def begin_step(self) -> None:
        self._stepped.clear()

    def updated(self) -> bool:
        """False after a step that only accumulated gradients. Such a step need not wait for other ranks."""
        return bool(self._stepped or not self._hooked)

    def before_optimizer_step(self, call: Callable[[], None]) -> None:
        self._hooks += [each.register_step_pre_hook(lambda *_: call()) for each in self._hooked]

    def optimizer_addresses(self) -> set[int]:
        """The tensors that only a step of a registered optimizer changes."""
        standard = [each for each in self._hooked if type(each).__module__.startswith("torch.optim.")]
        # A CUDA graph replays a step without calling its hooks.
        eager = [each for each in standard if not any(group.get("capturable") for group in each.param_groups)]
        items = (item for each in eager for state in each.state.values() for item in state.values())
        return {
            getattr(item, "_local_tensor", item).data_ptr() for item in items if hasattr(item, "data_ptr")
        }

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for buckets in self._buckets:
            buckets.stop_recording()

    def can_snapshot(self) -> bool:
        """False while FSDP2 holds gradients that it has not reduced."""
        if self.optimizers and len(self._stepped) == len(self.optimizers):
            return True
        sharded = (m for module in self._modules for m in module.modules() if hasattr(m, "_get_fsdp_state"))
        return not any(map(_has_unreduced_gradients, sharded))

    def replicated(self) -> set[int]:
        """The addresses of the large tensors that are the same on all ranks."""
        if not self._replicated:
            return set()
        tensors = self._replicated[:]
        for optimizer in self.optimizers:
            if type(optimizer).__module__.startswith("torch.optim."):
                states = (optimizer.state.get(parameter, {}) for parameter in self._replicated)
                tensors += [item for state in states for item in state.values() if _is_large(item)]
        return {tensor.data_ptr() for tensor in tensors}

    def get_gradients(self) -> dict[tuple[int, int], Any]:
        """Gradients that no optimizer has used in this step: the script may be accumulating them."""
        return {
            (number, at): parameter.grad
            for number, parameters in self._parameter_lists(lambda each: id(each) not in self._stepped)
            for at, parameter in enumerate(parameters)
            if parameter.grad is not None
        }

    def set_gradients(self, gradients: dict[tuple[int, int], Any]) -> None:
        parameters = dict(self._parameter_lists(lambda _: True))
        for (number, at), gradient in gradients.items():
            parameters[number][at].grad = gradient

    def get_buckets(self) -> list[tuple[list[int], bool]]:
        return [buckets.get() for buckets in self._buckets]

    def set_buckets(self, states: list[tuple[list[int], bool]]) -> None:
        for buckets, state in zip(self._buckets, states):
            buckets.set(*state)

    def parameters(self) -> list[Any]:
        frozen = [p for module in self._modules for p in module.parameters() if not p.requires_grad]
        return frozen + [p for _, parameters in self._parameter_lists(lambda _: True) for p in parameters]

    def _parameter_lists(self, wanted: Callable[[Any], bool]) -> list[tuple[int, list[Any]]]:
        lists = [(number, _parameters(each)) for number, each in enumerate(self.optimizers) if wanted(each)]
        return [(-1, self._not_optimized), *lists]


class _Buckets:
    """DDP regroups its gradients after its first step, by the order in which they arrived.

    The groups affect the rounding. So a resumed rank first runs a backward pass of zeros in the same order.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._order: dict[int, None] = {}
        self._parameters = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
        fixed = any(getattr(ddp, option, None) for option in _OTHER_REDUCERS)
        sparse = any(getattr(module, "sparse", False) is True for module in ddp.modules())
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._record, at))
            for at, parameter in enumerate([] if fixed or sparse else self._parameters)
            if hasattr(parameter, "register_post_accumulate_grad_hook")
        ]

    def _record(self, at: int, _: Any) -> None:
        self._order[at] = None

    def stop_recording(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def get(self) -> tuple[list[int], bool]:
        # DDP learns the order only from a backward pass that it has synchronized.
        if self._hooks and not (self._order and self._ddp.require_forward_param_sync):
            return [], self._ddp.require_forward_param_sync
        self.stop_recording()
        return list(self._order), self._ddp.require_forward_param_sync

    def set(self, order: list[int], syncs_buffers: bool) -> None:
        import torch

        # After a backward pass before the loop, the undisturbed run took its order from that pass too.
        regrouped = self._hooks and (self._ddp._has_rebuilt_buckets or self._ddp.reducer._rebuild_buckets())
        if self._hooks and not regrouped and sorted(order) == list(range(len(self._parameters))):
            self.stop_recording()
            self._order = dict.fromkeys(order)
            self._ddp.reducer.prepare_for_backward([])
            for at in order:
                torch.autograd.backward(self._parameters[at], torch.zeros_like(self._parameters[at]))
            for parameter in self._parameters:
                parameter.grad = None
        self._ddp.require_forward_param_sync = syncs_buffers


def _is_module(value: object) -> bool:
    # By type, because `isinstance` would wake a lazy proxy among the caller's variables.
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def _is_optimizer(value: object) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def _is_large(value: Any) -> bool:
    plain = type(value).__name__ in ("Tensor", "Parameter") and not value.is_sparse
    return bool(plain and value.numel() * value.element_size() >= LARGE_BYTES)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _replicated_in(ddp: Any, world_size: int) -> list[Any]:
    local_sgd = any("localSGD" in repr(hook) for hook in getattr(ddp, "_comm_hooks", ()))
    if world_size == 1 or ddp.process_group.size() != world_size or local_sgd:
        return []
    return list(filter(_is_large, ddp._module_parameters))


def _has_unreduced_gradients(module: Any) -> bool:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(
        group._partial_reduce_output is not None
        or parameter.unsharded_accumulated_grad is not None
        or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        for parameter in group.fsdp_params
    )
