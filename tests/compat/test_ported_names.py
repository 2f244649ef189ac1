"""What the recordings in tests/conformance cannot show of the names that ported scripts use."""

import signal

import pytest

import replicax as rx


@pytest.fixture
def own_sigterm_handler():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, before)


def train(directory, signal_at=None, config=None):
    """Adds 1 + 2 + ... + 5, counting steps outside `run`, as TensorFlow's guide does."""
    total, step = rx.Variable(0), rx.Variable(0)
    handler = rx.PreemptionCheckpointHandler(
        None, {"total": total, "step": step}, directory, config
    )
    start = handler.total_run_calls
    while int(step) < 5:
        handler.run(total.assign_add, int(step) + 1)
        step.assign_add(1)
        if handler.total_run_calls == signal_at:
            signal.raise_signal(signal.SIGTERM)
    return start, handler.total_run_calls, int(total)


@pytest.mark.slow
def test_a_preempted_loop_resumes_at_the_same_call(tmp_path, own_sigterm_handler):
    with pytest.raises(SystemExit) as caught:
        train(tmp_path, signal_at=2)
    assert caught.value.code == 143
    events = []
    config = rx.TerminationConfig(
        lambda: True, exit_fn=lambda: events.append("exit"), save_fn=lambda: events.append("save")
    )
    assert train(tmp_path, config=config) == (2, 5, 15)
    assert events == ["save", "exit"]


@pytest.mark.slow
def test_a_checkpoint_under_another_number_is_refused(tmp_path, own_sigterm_handler):
    with rx.CheckpointManager(tmp_path, {"x": rx.Variable(0)}) as manager:
        handler = rx.PreemptionCheckpointHandler(None, manager)
        handler.run(int)
        manager.save(handler.total_run_calls)
        handler.run(int)
        handler.run(int)
        manager.save(7)
        with pytest.raises(ValueError, match="handler.total_run_calls"):
            handler.run(int)
    with pytest.raises(ValueError, match="checkpoint_dir"):
        rx.PreemptionCheckpointHandler(None, manager.items)


def test_options_that_could_change_a_result_are_not_ignored_in_silence():
    with pytest.raises(ValueError, match="never call `accumulation_fn`"):
        rx.ReductionToOneDevice(accumulation_fn=max)
    with pytest.warns(UserWarning, match="`Own.reduce_implementation` will never be called"):

        class Own(rx.CrossDeviceOps):
            def reduce_implementation(self): ...

    with pytest.raises(TypeError, match="no option 'experimental_speed'"):
        rx.RunOptions(experimental_speed=1)
    with pytest.raises(ValueError, match="timeout_seconds"):
        rx.CommunicationOptions(timeout_seconds=-1)


def test_the_timeout_of_communication_options_reaches_the_job(monkeypatch):
    from replicax.multihost import startup

    seen, start = [], startup.start
    monkeypatch.setattr(startup, "start", lambda *args: seen.append(args[1].stuck) or start(*args))
    options = rx.CommunicationOptions(timeout_seconds=7, implementation="ring")
    rx.MultiWorkerMirroredStrategy(communication_options=options)
    rx.MultiWorkerMirroredStrategy(communication_options=options, stuck_timeout=9)
    assert seen == [7, 9]
