"""FSDP with torch.distributed.checkpoint and `sharded=`, on hosts that cannot see each other's folders."""

import signal

import pytest
from support.cluster import send

# Attempt A saves step 2A and waits for its fault. The first one also prints the weights of a calm run.
TRAIN = """
import hashlib, os, time, gangrun, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from fsdp_checkpoints import build, load, save, train_step

def digest(model, optimizer):
    moments = [value for state in optimizer.state.values() for value in state.values()]
    whole = [getattr(one, "full_tensor", one.clone)().detach() for one in (*model.parameters(), *moments)]
    return hashlib.sha256(b"".join(sorted(tensor.numpy().tobytes() for tensor in whole))).hexdigest()

attempt = gangrun.info().attempt
if attempt == 1:
    calm = build()
    for step in range(8):
        train_step(*calm, step)
        print("calm", step + 1, digest(*calm))
state = build()
first = load(*state)
if first:
    folder = gangrun.last_checkpoint().path
    print("loaded", first, digest(*state), *sorted(path.name for path in folder.glob("*.distcp")))
if attempt == 2:
    try:
        dcp.load({"optimizer": get_optimizer_state_dict(*state)}, checkpoint_id=folder, no_dist=True)
    except BaseException as error:
        print("alone:", str(error).replace("\\n", " "))
for step in (first, first + 1):
    train_step(*state, step)
save(*state, first + 2)
print("saved")
time.sleep(600 if attempt < 5 else 0)
"""


@pytest.mark.slow
def test_fsdp_resumes_exactly_after_losing_a_rank_a_disk_and_both_copies_and_at_another_size(hosts):
    hosts.add_nodes(6)
    hosts.copy("frameworks/fsdp_checkpoints.py")
    job = hosts.submit("-N", "2:3", hosts.write("train.py", TRAIN))

    def nodes_after_saving(attempt):
        view = hosts.wait_for_job(job, lambda view: 2 * attempt in [at["step"] for at in view["checkpoints"]])
        nodes = view["attempts"][attempt - 1]["nodes"]
        # A destroyed node loses the log lines that it has not sent.
        hosts.wait_for_lines(job, "^saved$", len(nodes), attempt=attempt)
        return nodes

    processes = hosts.nodes[nodes_after_saving(1)[1]].job_processes()
    send([process for process in processes if process.environ().get("RANK") == "1"], signal.SIGKILL)
    hosts.destroy(nodes_after_saving(2)[0])
    hosts.destroy(*nodes_after_saving(3)[:2])  # Of three nodes, any two hold both copies of some part.
    hosts.destroy(nodes_after_saving(4)[2])
    view = hosts.wait_for_end(job)

    assert [attempt["world_size"] for attempt in view["attempts"]] == [3, 3, 3, 3, 2]
    calm = dict(found.groups() for found in hosts.wait_for_lines(job, r"^calm (\d+) (\w+)"))
    for attempt in (2, 3, 4, 5):
        step = str(2 * attempt - 2)
        for rank in range(view["attempts"][attempt - 1]["world_size"]):
            files = [f"__{owner}_0.distcp" for owner in ((rank,) if attempt < 5 else (0, 1, 2))]
            assert " ".join(["loaded", step, calm[step], *files]) in hosts.texts(
                job, attempt=attempt, rank=rank
            )
    assert hosts.wait_for_lines(job, r"^alone: .*call `dcp.load` on all ranks together")
