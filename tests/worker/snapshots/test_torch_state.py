"""`gangrun.steps` with real PyTorch objects, outside a job."""

import subprocess
import sys
import textwrap

import pytest
from support.cluster import clean_environment
from support.environments import python_with

pytestmark = pytest.mark.slow

# One start of torch serves all sizes: the ranks are forked.
PRELUDE = """
import os, sys, warnings, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp, torch._dynamo
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
import gangrun
warnings.simplefilter("ignore")
torch.set_num_threads(1)

def gang(size, work, *words):
    store = f"file://{os.getcwd()}/store-{os.urandom(4).hex()}"
    def rank(number):
        dist.init_process_group("gloo", init_method=store, rank=number, world_size=size)
        work(*words)
        dist.barrier()
    mp.start_processes(rank, nprocs=size, start_method="fork")

def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 130), nn.Tanh(), nn.Linear(130, 130), nn.Tanh(), nn.Linear(130, 1))

def train(model, optimizer, folder, total, crash_at=None, every=1, **options):
    for step in gangrun.steps(total, {"model": model, "optimizer": optimizer}, folder=folder, **options):
        if step == crash_at:
            return
        updates = step % every == every - 1
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(updates)
        torch.manual_seed(step * 10 + dist.get_rank())
        model(torch.randn(4, 8)).square().mean().backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()

def whole(model, optimizer):
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    tensors = *model.state_dict().values(), *moments
    return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]

def same(first, second):
    assert len(first) == len(second) and all(map(torch.equal, first, second))
"""


def run(folder, program, python=sys.executable):
    env = clean_environment(GLOO_SOCKET_IFNAME="lo")
    command = [python, "-c", PRELUDE + textwrap.dedent(program)]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_shards_are_read_by_dcp_and_are_divided_again_between_other_numbers_of_ranks(tmp_path):
    said = run(
        tmp_path,
        """
        def build(kind):
            model = network()
            if kind == "ddp":
                model = DistributedDataParallel(model)
            elif kind in ("hsdp", "tp"):
                mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("a", "b"))
                if kind == "tp":
                    replicated = torch.distributed.tensor.Replicate()
                    plan = {name: ColwiseParallel(output_layouts=replicated) for name in "02"}
                    parallelize_module(model, mesh["b"], plan)
                fully_shard(model, mesh=mesh["a"] if kind == "tp" else mesh)
            elif kind == "fsdp":
                fully_shard(model)
            return model, torch.optim.Adam(model.parameters(), foreach=False)

        def save(kind):
            model, optimizer = build(kind)
            train(model, optimizer, kind, 2)
            tensors = whole(model, optimizer)
            if dist.get_rank() == 0:
                torch.save(tensors, f"{kind}.pt")

        def load(kind, built_as):
            model, optimizer = build(built_as)
            train(model, optimizer, kind, 2)
            same(whole(model, optimizer), torch.load(f"{kind}.pt"))

        def load_with_dcp(kind):
            model, optimizer = build("plain")
            model(torch.ones(8)).backward()
            optimizer.step()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            dcp.load(state, checkpoint_id=f"{kind}/step-2")
            same(whole(model, optimizer), torch.load(f"{kind}.pt"))

        for kind, size, others in (("fsdp", 3, (2, 4)), ("ddp", 2, (3,)), ("hsdp", 4, (2,)), ("tp", 4, (2,))):
            gang(size, save, kind)
            for other in others:
                gang(other, load, kind, kind)
            gang(1, load_with_dcp, kind)
        gang(1, load, "fsdp", "plain")
        """,
    )
    assert "saved by 3 ranks, and is now divided between 2.\n" in said
    assert "between 4. Not restored exactly: ranks from 3 keep their random generators" in said
    assert "Warning" not in said
    # The large weight and its two moments are there once, although two ranks had them.
    shared = sum(path.stat().st_size for path in tmp_path.glob("ddp/step-2/shared-*"))
    assert 3 * 130 * 130 * 4 < shared < 4 * 130 * 130 * 4


def test_accumulation_across_steps_a_sharded_optimizer_and_ddps_buckets_resume_exactly(tmp_path):
    run(
        tmp_path,
        """
        from functools import partial
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def attempt(kind, folder, crash_at, first):
            inner = network()
            wrap = fully_shard if kind == "fsdp" else partial(DistributedDataParallel, bucket_cap_mb=0.01)
            wrapper = wrap(inner)
            if kind == "zero":
                optimizer = ZeroRedundancyOptimizer(inner.parameters(), torch.optim.Adam)
            else:
                optimizer = torch.optim.Adam(inner.parameters())
            taken = []
            inner.register_forward_pre_hook(lambda *_: taken.append(1))
            train(wrapper, optimizer, folder, 9, crash_at, every=3, snapshot_every=1)
            assert len(taken) == (crash_at or 9) - first
            return whole(inner, optimizer)

        def compare(kind, first):
            undisturbed = attempt(kind, f"{kind}-a", None, 0)
            attempt(kind, f"{kind}-b", 5, 0)
            dist.barrier()
            same(attempt(kind, f"{kind}-b", None, first), undisturbed)

        gang(3, compare, "fsdp", 3)  # No snapshot is taken while FSDP holds unreduced gradients.
        gang(3, compare, "ddp", 5)
        gang(3, compare, "zero", 5)
        """,
    )


def test_ranks_that_drift_apart_while_they_accumulate_keep_a_snapshot_in_common(tmp_path):
    run(
        tmp_path,
        """
        from contextlib import nullcontext

        def attempt(folder, crash_at=None):
            model = DistributedDataParallel(network())
            optimizer, taken = torch.optim.Adam(model.parameters()), []
            state = {"model": model, "optimizer": optimizer}
            for step in gangrun.steps(18, state, folder=folder, snapshot_every=1):
                if step == crash_at:
                    break
                updates = step % 6 == 5
                with nullcontext() if updates else model.no_sync():
                    model(torch.randn(4, 8)).square().mean().backward()
                if updates:
                    optimizer.step()
                    optimizer.zero_grad()
                taken.append(step)
            dist.barrier()
            return taken[0], whole(model, optimizer)

        def work():
            attempt("b", (13, 17)[dist.get_rank()])  # Rank 1 goes on until it needs rank 0.
            first, resumed = attempt("b")
            assert first == 11, first
            same(resumed, attempt("a")[1])

        gang(2, work)
        """,
    )


def test_ddp_weights_that_differ_between_ranks_are_not_replaced_by_a_peers_silently(tmp_path):
    run(
        tmp_path,
        """
        def work():
            model = DistributedDataParallel(network())
            for _ in gangrun.steps(1, {"model": model}, folder="a"):
                model.module[2].weight.data += dist.get_rank()
            dist.barrier()
            try:
                gangrun.steps(2, {"model": model}, folder="a")
            except RuntimeError as error:
                assert dist.get_rank() == 1 and "had other values than its peers" in str(error)
            else:
                assert dist.get_rank() == 0

        gang(2, work)
        """,
    )


@pytest.mark.heavy
def test_a_loader_resumes_at_every_position_however_the_script_iterates_it(tmp_path):
    run(
        tmp_path,
        """
        import itertools
        from torchdata.stateful_dataloader import StatefulDataLoader

        def attempt(folder, workers, own_generator, style, crash_at=None):
            torch.manual_seed(0)
            generator = torch.Generator().manual_seed(1) if own_generator else None
            loader = StatefulDataLoader(range(6), 2, shuffle=True, num_workers=workers, generator=generator)
            dice, seen = torch.Generator(), []
            odd = {"half": torch.ones(2, 3, dtype=torch.bfloat16).t(), "none": torch.ones(0), "dice": dice}

            def epochs():
                while True:
                    yield from loader
                    seen.append("the end of an epoch")

            batches = iter(loader) if style == "early" else epochs() if style == "epochs" else iter(())
            state = {"loader": loader, "seen": seen, "odd": odd}
            for step in gangrun.steps(8, state, folder=folder, snapshot_every=1):
                if step == crash_at:
                    return None
                if (batch := next(batches, None)) is None:
                    batch = next(batches := iter(loader))
                odd["half"] = odd["half"] * 2
                seen.append((batch.tolist(), torch.rand(1).item(), torch.rand(1, generator=dice).item()))
            return seen, odd["half"].tolist(), odd["half"].stride()

        kinds = itertools.product((0, 1), (False, True), ("early", "late", "epochs"))
        for number, kind in enumerate(kinds):
            undisturbed = attempt(f"{number}", *kind)
            for crash_at in (3, 4):
                attempt(f"{number}-{crash_at}", *kind, crash_at)
                assert attempt(f"{number}-{crash_at}", *kind) == undisturbed, (kind, crash_at)
        """,
        python_with("torchdata"),
    )


def test_the_first_step_on_two_threads_is_as_exact_as_later_ones(tmp_path):
    """Without `cpu_math`, MKL gave an inexact square root in 1 to 2% of processes, on an Intel CPU."""
    script = """
import os, torch, gangrun
from gangrun.worker.snapshots import folder_storage, loop
inexact = 0
for _ in range(400):
    if not os.fork():
        torch.set_num_threads(2)
        for step in gangrun.steps(1, {"model": torch.nn.Linear(1, 1)}):
            values, rows = torch.rand(8192), torch.rand(96, 64)
            rows @ rows.T, torch.ones(100_000).add_(1)
            os._exit(not torch.equal(values.sqrt(), values.sqrt()))
    inexact += os.wait()[1] != 0
print(inexact)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)

    assert (done.stdout, done.stderr) == ("0\n", "")
