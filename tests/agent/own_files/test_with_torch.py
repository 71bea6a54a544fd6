"""A plain DDP script that knows nothing of gangrun, on hosts that share no folder."""

import re
import shutil

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import hashlib, os, sys, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Linear(256, 256)
    model, first = torch.nn.parallel.DistributedDataParallel(net), 0
    optimizer = torch.optim.Adam(model.parameters())
    if os.path.exists("snapshot.pt"):
        saved = torch.load("snapshot.pt")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    print(f"from {first}", flush=True)

    def train(model, optimizer, step, rank):
        data = torch.randn(8, 256, generator=torch.Generator().manual_seed(2 * step + rank))
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()

    def digest(net):
        return hashlib.sha256(bytes(net.weight.detach().flatten().view(torch.uint8).tolist())).hexdigest()

    for step in range(first, 30):
        train(model, optimizer, step, dist.get_rank())
        if step in (9, 19):
            if dist.get_rank() == 0:
                state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
                torch.save(state, "snapshot.pt")
            print(f"waiting at {step + 1}", flush=True)
            time.sleep(600)

    torch.manual_seed(0)
    undisturbed = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.Adam(undisturbed.parameters())
    for step in range(30):
        train(undisturbed, optimizer, step, dist.get_rank())
    print("weights", digest(net), digest(undisturbed.module), flush=True)
    dist.destroy_process_group()
"""


def test_state_alone_carries_it_through_a_lost_node_and_a_preemption(hosts):
    hosts.add_nodes(3)
    options = ("-N", 2, "--cpus", 4, "--preemptible", "--state", "snapshot.pt")
    job = hosts.submit(*options, hosts.write("train.py", SCRIPT))
    view = hosts.wait_for_job(job, lambda view: view["state_saved_at"], "a save")
    hosts.wait_for_lines(job, "waiting at 10", 2)  # The crash would lose lines that have not arrived.
    lost = hosts.nodes[view["attempts"][0]["nodes"][0]]
    lost.crash()
    shutil.rmtree(lost.data, ignore_errors=True)

    hosts.wait_for_lines(job, "waiting at 20", 2)
    urgent = hosts.submit("-N", 2, "--cpus", 4, "--priority", 10, "true")
    hosts.wait_for_end(urgent)
    view = hosts.wait_for_end(job)

    assert "preempted" in view["attempts"][1]["reason"]
    texts = hosts.texts(job)
    assert [text for text in texts if text.startswith("from")] == [
        f"from {n}" for n in (0, 0, 10, 10, 20, 20)
    ]
    weights = [found.groups() for text in texts if (found := re.match(r"weights (\w+) (\w+)", text))]
    assert len(weights) == 2
    assert len({*weights[0], *weights[1]}) == 1
