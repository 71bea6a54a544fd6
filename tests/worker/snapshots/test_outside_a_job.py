"""`gangrun.steps` in a plain Python process, where it resumes from a local folder."""

import os
import random
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.cluster import clean_environment

import gangrun
from gangrun.worker.snapshots import slot_file


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(folder, total=20, crash_at=None, **options):
    """Returns the steps that it took, and all of its state."""
    random.seed(1)
    np.random.seed(2)
    weights, generator = np.zeros((3, 4), order="F"), np.random.default_rng(3)
    layer = np.ones(5, dtype=np.float32)
    notes = {"layers": [layer], "best": layer, "count": 0, "log": [], "own": np.zeros(2)}
    own, taken = notes["own"], []
    state = {"weights": weights, "generator": generator, "notes": notes}
    for step in gangrun.steps(total, state, folder=folder, **{"snapshot_every": 1, **options}):
        weights += generator.normal(size=weights.shape) * random.random() + np.random.rand()
        if step == crash_at:
            raise Crash
        own += 1
        notes["layers"][0] = notes["layers"][0] * 1.5
        notes["count"] += 1
        notes["log"] += [bytes([step]) * 30_000]  # It outgrows its slots.
        taken.append(step)
    return taken, repr((weights.tobytes(), own, notes, random.random(), generator.random()))


@pytest.mark.parametrize(("keep_snapshots", "first"), [(True, 13), (False, 10)])
def test_numpy_state_resumes_exactly_from_a_snapshot_or_else_a_checkpoint(tmp_path, keep_snapshots, first):
    _, undisturbed = train("a")
    with pytest.raises(Crash):
        train("b", crash_at=13, save_every=5)
    for slot in [] if keep_snapshots else tmp_path.glob("b/snapshot-*"):
        slot.unlink()

    taken, resumed = train("b")

    # The crash may have cancelled the checkpoint of step 10.
    assert taken[0] in ({first} if keep_snapshots else {5, first})
    assert resumed == undisturbed
    assert all(path.name.startswith("step-") for path in (tmp_path / "b").iterdir())


def test_a_snapshot_that_was_cut_short_is_not_used(monkeypatch):
    _, undisturbed = train("a")
    real = slot_file.write_header

    def die_before_the_header_of_step_7(descriptor, header):
        if header and header.step == 7:
            raise Crash
        real(descriptor, header)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(slot_file, "write_header", die_before_the_header_of_step_7)
        train("b")

    assert train("b") == (list(range(6, 20)), undisturbed)


def test_a_finished_loop_takes_no_steps_and_a_higher_total_goes_on(tmp_path, capsys):
    _, finished = train("a", save_every=3)

    assert train("a") == ([], finished)
    assert "Resuming from the checkpoint at step 20" in capsys.readouterr().err
    assert train("a", total=25) == (list(range(20, 25)), train("b", total=25)[1])
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == ["step-20", "step-25"]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="there `Path.glob` ignores a deleted folder")
def test_another_rank_may_delete_an_old_checkpoint_at_the_same_time(tmp_path, monkeypatch, capsys):
    real, deleted = os.scandir, []

    def delete_before_listing(path="."):
        if str(path).endswith("step-5") and not deleted:
            deleted.append(path)
            shutil.rmtree(path)
        return real(path)

    train("a", total=5)
    train("a", total=10)
    monkeypatch.setattr(os, "scandir", delete_before_listing)
    train("a", total=15)

    assert deleted
    assert "Warning" not in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path / "a")) == ["step-10", "step-15"]


def test_a_script_resumes_after_kill_9_but_not_from_a_run_with_other_arguments(tmp_path):
    (tmp_path / "count.py").write_text(
        "import os, gangrun\n"
        "state = {'sum': 0}\n"
        "for step in gangrun.steps(10, {'state': state}):\n"
        "    print(step, end=' ', flush=True)\n"
        "    state['sum'] += step\n"
        "    if str(step) == os.environ.get('DIE_AT'): os.kill(os.getpid(), 9)\n"
        "print(state['sum'], end='')\n"
    )

    def run(*words, **env):
        command = [sys.executable, "count.py", *words]
        return subprocess.run(command, env=clean_environment(**env), capture_output=True, text=True).stdout

    assert run(DIE_AT="3") == "0 1 2 3 "
    assert run("--lr", "2") == "0 1 2 3 4 5 6 7 8 9 45"
    assert run() == "3 4 5 6 7 8 9 45"


def test_a_later_loop_in_the_same_process_does_not_resume_from_a_finished_one():
    assert [list(gangrun.steps(3, {})) for _ in range(3)] == [[0, 1, 2]] * 3


def test_numpys_cached_normal_value_is_restored():
    def draw(folder, crash_at=None):
        np.random.seed(0)
        drawn = []
        for step in gangrun.steps(6, {"drawn": drawn}, folder=folder, snapshot_every=1):
            if step == crash_at:
                break
            drawn.append(np.random.randn())  # Every second call changes only the cached value.
        return drawn

    for crash_at in (3, 4):
        draw(f"b{crash_at}", crash_at)
        assert draw(f"b{crash_at}") == draw(f"a{crash_at}")


def test_a_value_that_the_loop_replaces_in_the_state_is_saved(capsys):
    def double(crash_at=None):
        weights = np.ones(2)
        state = {"weights": weights}
        for step in gangrun.steps(6, state, folder="a", snapshot_every=1):
            if step == crash_at:
                break
            state["weights"] = weights = weights * 2
        return weights.tolist()

    double(crash_at=4)

    assert double() == [64, 64]
    assert "Warning" not in capsys.readouterr().err


def test_changes_that_no_snapshot_follows_are_named_once(capsys):
    weights, kept = np.ones(2), np.ones(2)
    best, state = kept, {"weights": weights, "kept": kept}
    for _ in gangrun.steps(3, state):
        weights, best, state["loss"] = weights * 2, best * 2, 0.5

    added, replaced = capsys.readouterr().err.splitlines()
    assert "'loss' was added" in added
    assert "the variable 'weights' a new object" in replaced


def test_added_removed_and_reshaped_values_are_named(capsys):
    list(gangrun.steps(1, {"old": [1], "weights": np.zeros(2)}, folder="a"))

    gangrun.steps(2, {"new": [2], "weights": np.zeros(2)}, folder="a")
    with pytest.raises(
        RuntimeError, match=r"'weights' is float64 of shape \(2,\), but the script's .*\(3,\)"
    ):
        gangrun.steps(2, {"weights": np.zeros(3)}, folder="a")

    said = capsys.readouterr().err
    assert "'new' was not saved" in said
    assert "'old' was saved, but" in said


class Stateful:
    state_dict = load_state_dict = None


@pytest.mark.parametrize(
    ("total", "state", "options", "message"),
    [
        (1.5, {}, {}, "a whole number as total"),
        (-1, {}, {}, "a total from 0"),
        (1, {}, {"save_every": 0}, "a save_every from 1"),
        (1, [[]], {}, "the state by name"),
        (1, {"epoch": 3}, {}, "cannot restore 'epoch'.*put it in a dict"),
        (1, {"all": [Stateful()]}, {}, "a name of its own"),
        (2, {"notes": {"lock": threading.Lock()}}, {}, "cannot pickle the state of 'notes'"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(total, state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(gangrun.steps(total, state, **options))
