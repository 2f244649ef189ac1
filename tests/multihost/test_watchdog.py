"""The watchdog's reasoning, on a clock that the tests turn."""

from replicax.multihost.timeouts import Timeouts
from replicax.multihost.watchdog import (
    EXIT,
    FINISHED,
    PROGRAMS,
    HostStatus,
    Wait,
    Watchdog,
    tabulate,
)

NAMES = ["chief 0", "worker 0", "worker 1"]


def watch(statuses_at, seconds, stuck=100):
    """Each finding up to the first fatal one, with its time."""
    watchdog, found = Watchdog(NAMES, Timeouts(stuck=stuck), 0), []
    for now in range(seconds):
        rounds = {}
        for host, status in enumerate(statuses_at(now)):
            if status is not None:
                watchdog.hear(host, status, now)
                if status.wait:
                    rounds.setdefault(status.wait.round, {})[host] = None
        found += [(now, finding) for finding in watchdog.inspect(rounds, now)]
        if found and found[-1][1].fatal:
            break
    return found


def test_a_host_that_lags_but_moves_is_not_stuck():
    assert (
        watch(lambda now: [HostStatus(now + 9), HostStatus(now + 9), HostStatus(now // 10)], 500)
        == []
    )


def test_hosts_that_all_pause_are_not_stuck():
    assert watch(lambda now: [HostStatus(5)] * 3, 500) == []


def test_a_stuck_host_is_named_early_and_ends_the_job_late():
    found = watch(
        lambda now: [HostStatus(6, "step"), HostStatus(6, "step"), HostStatus(5, where="a.py:3")],
        500,
    )
    assert [(now, f.fatal) for now, f in found] == [
        (20, False),
        (40, False),
        (80, False),
        (100, True),
    ]
    assert "chief 0 and worker 0 are waiting for worker 1" in found[0][1].text
    assert "worker 1: is at a.py:3" in found[0][1].text


def test_compiling_does_not_count():
    found = watch(
        lambda now: [HostStatus(6), HostStatus(6), HostStatus(5, compiling=now < 300)], 500
    )
    assert [now for now, _ in found] == [320, 340, 380, 400]


def test_finished_hosts_wait_for_one_that_still_works():
    done = HostStatus(5, wait=Wait(EXIT, 0, FINISHED))
    found = watch(lambda now: [HostStatus(5), done, done], 500)
    assert found
    assert not any(finding.fatal for _, finding in found)


def test_leaving_the_common_path_fails_at_once():
    reads = HostStatus(5, wait=Wait(PROGRAMS, 5, "reads total", expected="runs step"))
    ((now, finding),) = watch(
        lambda now: [reads, HostStatus(9, "reduces"), HostStatus(6, "runs step")], 9
    )
    assert (now, finding.fatal) == (0, True)
    assert "chief 0: reads total\n  worker 0 and worker 1: runs step" in finding.text


def test_waiting_for_different_things_is_a_deadlock_if_it_lasts():
    a, b = (
        HostStatus(5, wait=Wait("a", 0, "waits for a")),
        HostStatus(5, wait=Wait("b", 0, "waits for b")),
    )
    assert watch(lambda now: [a, a, b] if now < 3 else [HostStatus(5)] * 3, 50) == []
    ((_, finding),) = watch(lambda now: [a, a, b], 50)
    assert finding.fatal
    assert "worker 1: waits for b" in finding.text


def test_a_silent_host_is_named_once():
    ((_, finding),) = watch(lambda now: [HostStatus(), None, HostStatus()], 50)
    assert "No sign of life from worker 0" in finding.text


def test_long_versions_show_where_they_differ():
    text = tabulate(NAMES, {i: f"step({'x' * 5000}{v}{'y' * 5000})" for i, v in enumerate("AAB")})
    assert len(text) < 1500
    assert all(part in text for part in ("step(", "xAy", "xBy"))


def test_a_program_that_never_ends_is_reported_and_ends_the_job():
    found = watch(lambda now: [HostStatus(5, "run step", running=True)] * 3, 500)
    assert [(now, f.fatal) for now, f in found] == [
        (20, False),
        (40, False),
        (80, False),
        (100, True),
    ]
    assert "run step" in found[0][1].text


def test_a_job_of_long_steps_is_told_once():
    found = watch(lambda now: [HostStatus(now // 30, running=True)] * 3, 500)
    assert [finding.fatal for _, finding in found] == [False]


def test_a_slow_step_is_not_called_a_disagreement():
    together = [HostStatus(5, running=True)] * 3
    for statuses in together, [HostStatus(6, running=True), *together[1:]]:
        texts = [finding.text for _, finding in watch(lambda _, each=statuses: each, 500)]
        assert "may be healthy" in texts[0]
        assert not any("same calls" in text or "disagree" in text for text in texts)


def test_a_compiler_that_never_ends_is_reported():
    found = watch(lambda now: [HostStatus(5), *[HostStatus(5, compiling=True)] * 2], 700)
    assert [(now, finding.fatal) for now, finding in found] == [(300, False), (600, False)]
    assert "worker 0 and worker 1: is at" in found[0][1].text


def test_a_frozen_relay_is_named_and_not_the_hosts_behind_it(monkeypatch):
    monkeypatch.setenv("REPLICAX_FAN_OUT", "1")
    ((_, finding),) = watch(lambda now: [HostStatus(), None, None], 50)
    assert "from worker 0 for" in finding.text


def test_a_host_that_was_last_heard_compiling_is_named_once_the_chief_has_compiled():
    def statuses(now):
        last = HostStatus(5, compiling=True) if now < 3 else None
        return [HostStatus(5, compiling=now < 30), HostStatus(5), last]

    ((now, finding),) = watch(statuses, 60)
    assert now == 30 + Timeouts().silence
    assert "No sign of life from worker 1" in finding.text
