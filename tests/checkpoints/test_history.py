"""Going back, retention, other people's folders, and a random mix of all that with kills."""

import json
import math
import os
import random
import shutil

import numpy as np
import pytest

import replicax as rx
from replicax.checkpoints import history, saving, stores


def manager_of(directory, value=0, **options):
    return rx.CheckpointManager(directory, {"w": {"w": np.full(3, value)}}, **options)


def save(manager, step, value=None, **options):
    manager.items["w"] = {"w": np.full(3, step if value is None else value)}
    manager.save(step, **options)
    manager.wait()


def restored(manager, step=None):
    return manager.restore(step), *set(manager.items["w"]["w"].tolist())


@pytest.fixture(params=["renames", "cannot rename"])
def directory(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("A mounted bucket renames no folder.")

    if request.param != "renames":
        monkeypatch.setattr(os, "rename", refuse)
    return tmp_path / "my runs"


def test_abandoned_steps_are_named_and_can_be_saved_again(directory, caplog):
    manager = manager_of(directory)
    for step in (200, 300, 400):
        save(manager, step)
    manager.restore(200)
    save(manager, 210)
    assert "after the steps [300, 400]" in caplog.text
    manager = manager_of(directory, max_to_keep=3)
    assert restored(manager) == (210, 210)
    save(manager, 300, -1)
    assert "abandoned steps [300] are deleted" in caplog.text
    assert (manager.all_steps(), restored(manager)) == ([400, 210, 300], (300, -1))
    with pytest.raises(ValueError, match="already has a checkpoint for step 210"):
        manager.save(210)
    assert len(os.listdir(directory)) == 3


def test_retention_metrics_and_metadata_hold_across_restarts(tmp_path):
    options = {"max_to_keep": 1, "keep_every": 4, "keep_best": ("loss", "min")}
    for step, loss in enumerate([math.nan, np.float32(0.5), 0.5, 2, math.nan, 3], 1):
        manager = manager_of(tmp_path, **options)
        save(manager, step, metrics={"loss": loss}, metadata={"at": (step, b"x")})
    assert (manager.all_steps(), manager.best_step()) == ([2, 4, 6], 2)
    assert (manager.metrics(2), manager.metadata(4)) == ({"loss": 0.5}, {"at": (4, b"x")})
    for bad in ({"metrics": {"los": 1}}, {"metrics": {"loss": np.ones(2)}}, {"metadata": {1: len}}):
        with pytest.raises((TypeError, ValueError), match="metadata"):
            manager.save(7, **bad)


def test_links_and_foreign_folders_are_left_alone(directory, tmp_path):
    save(manager_of(tmp_path / "base"), 9)
    (directory / "2").mkdir(parents=True)
    (directory / "2" / "notes.txt").write_text("mine")
    (directory / "9").symlink_to(tmp_path / "base" / "9")
    manager = manager_of(directory.as_uri(), max_to_keep=1)
    assert (manager.restore(), restored(manager, 9)) == (None, (9, 9))
    for step in (2, 9, 3):
        save(manager, step, -step)
        assert restored(manager) == (step, -step)
    assert sorted(os.listdir(directory)) == ["2", "3", "9"]
    assert restored(manager_of(tmp_path / "base")) == (9, 9)


@pytest.mark.parametrize(
    "path", ["az://a/b", "hdfs:///a", "s3:/a/b", "gs://", "file://host/a", "a\\b"]
)
def test_a_path_that_cannot_work_is_refused_at_once(path):
    with pytest.raises(ValueError, match="bucket/path"):
        manager_of(path)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_the_last_reported_save_survives_any_sequence(directory, monkeypatch):
    """A kill stops a job before one of its changes to the store, and lets it clean up nothing.

    In place of a kill, another job may make a whole save at that moment.
    """
    rng, trap, fired = random.Random(0), {}, []

    def guarded(method):
        def call(*args):
            if trap:
                trap["after"] -= 1
                if trap["after"] < 0:
                    fired.append(action := trap["action"])
                    trap.clear()
                    action()
            return method(*args)

        return call

    for name in ("write_many", "delete_many", "delete_folder", "rename"):
        monkeypatch.setattr(stores.LocalStore, name, guarded(getattr(stores.LocalStore, name)))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    # Saves run on this thread, so that the seed decides everything.
    monkeypatch.setattr(saving._Save, "start", saving._Save.run)
    monkeypatch.setattr(saving._Save, "join", lambda _: None)
    options = {"max_to_keep": 2, "keep_every": 7, "keep_best": ("loss", "min")}
    values, candidates, losses, refusals = {}, [], {}, []

    def kill():
        raise Killed

    def attempt(job):
        """Saves the job's next step. `candidates` are those that a restart may resume from."""
        monkeypatch.setattr(history, "_PROCESS", job["name"])
        step, value = job["step"] + 1, rng.getrandbits(30)
        losses[value], values[value] = rng.choice([math.nan, rng.random()]), step
        candidates.append(value)
        try:
            save(job["manager"], step, value, metrics={"loss": losses[value]})
        except Killed:
            return False
        except history.AnotherJobError:
            refusals.append(step)
            return False
        # A job that overtook this one at its last moment has saved later.
        del candidates[: candidates.index(value) if value in candidates else 0]
        job["step"] = step
        return True

    def start(step=None):
        manager = manager_of(directory, **options)
        return {"name": str(rng.random()), "manager": manager, "step": manager.restore(step) or 0}

    def overtake():
        name = history._PROCESS
        assert attempt(start())
        monkeypatch.setattr(history, "_PROCESS", name)

    job, reader = start(), manager_of(directory, **options)
    assert attempt(job)
    for _ in range(70):
        before = {x: restored(reader, x)[1] for x in reader.all_steps()}
        move = rng.choice(["save", "back", "second", "kill", "kill", "kill", "overtake"])
        if move == "back":
            job = start(rng.choice(list(before)))
        elif move == "second":
            assert attempt(start()) and not attempt(job)
            job = start()
        elif move != "save":
            trap.update(after=rng.randrange(11), action=kill if move == "kill" else overtake)
        is_saved, was_fired = attempt(job), move in ("kill", "overtake") and not trap
        trap.clear()
        assert is_saved or was_fired
        job = start() if was_fired else job
        step, value = restored(reader)
        assert value in candidates and values[value] == step
        after = {x: restored(reader, x)[1] for x in reader.all_steps()}
        assert all(x in after for x in before if x % 7 == 0)
        stayed = [v for x, v in before.items() if x not in after or after[x] == v]
        best = min((losses[v] for v in stayed if not math.isnan(losses[v])), default=math.inf)
        # Only saving its own step again may cost the best checkpoint.
        assert best == math.inf or losses[after[reader.best_step()]] <= best or was_fired
    assert fired.count(kill) > 10 and len(refusals) > 5
    assert attempt(start()) and len(os.listdir(directory)) == len(reader.all_steps())


def test_a_damaged_record_never_hides_the_newest_step(tmp_path):
    manager = manager_of(tmp_path)
    save(manager, 1), save(manager, 2)
    assert json.loads((tmp_path / "2/replicax.json").read_text())["format_version"] == 2
    for name in ("commit_success.txt", "replicax.json"):
        (tmp_path / "2" / name).write_text("")
        with pytest.raises(ValueError, match="step 2.*damaged"):
            manager.restore()
    shutil.rmtree(tmp_path / "2")
    assert restored(manager) == (1, 1)
