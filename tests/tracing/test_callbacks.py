"""Steps that call back into Python, beside Ctrl-C and other threads."""

import contextlib
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools import mirrored, variable

from replicax.core import jax_compat


@pytest.fixture(autouse=True)
def _no_failed_callback_is_left():
    yield
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        jax_compat.wait_for_callbacks()


@pytest.mark.parametrize(("way", "replicas"), [("run", 1), ("run", 2), ("jit", 2)])
def test_ctrl_c_leaves_all_variables_at_one_step(way, replicas):
    strategy = mirrored(replicas)
    w, count = variable(strategy, np.eye(32)), variable(strategy, 0)

    def step():
        power = jax.lax.fori_loop(0, 20, lambda _, a: a @ a, jnp.sign(w.value))
        w.assign_add(power)
        count.assign_add(1)
        jax.debug.callback(lambda _: None, power[0, 0])

    call = strategy.jit(step) if way == "jit" else lambda: strategy.run(step)
    call()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(8):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
                while True:
                    call()
            assert w.numpy()[0, 0] == int(count) + 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_ctrl_c_inside_the_callback_itself():
    strategy, interrupts = mirrored(1), [False, True, False]
    count = variable(strategy, 0)

    def log():
        if interrupts.pop():
            raise KeyboardInterrupt

    def step():
        count.assign_add(1)
        jax.debug.callback(log)

    strategy.run(step)
    with pytest.raises(KeyboardInterrupt):
        strategy.run(step)
    strategy.run(step)
    assert int(count) == 2


def test_threads_read_assign_and_step_beside_a_step_that_logs():
    strategy, logged = mirrored(2), []
    count, rate = variable(strategy, 0), variable(strategy, 1)

    def logging():
        count.assign_add(rate.value)
        jax.debug.callback(lambda: logged.append(int(count)))

    def quiet():
        count.assign_add(1)
        rate.assign(rate.value * 1)

    def repeat(work):
        for _ in range(40):
            work()
            int(count)

    works = [lambda: strategy.run(logging)] * 2
    works += [lambda: strategy.run(quiet), lambda: count.assign_add(1)]
    threads = [threading.Thread(target=repeat, args=(work,), daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    jax.effects_barrier()
    assert (int(count), len(logged)) == (160, 160)


def test_a_callback_may_read_any_variable_and_write_those_that_its_step_does_not():
    strategy = mirrored(1)
    count, calls = variable(strategy, 0), variable(strategy, 0)

    def read():
        calls.assign_add(1)
        return count.numpy()

    def doubling():
        count.assign_add(jax.pure_callback(read, np.int32(0)) + 1)

    for _ in range(3):
        strategy.run(doubling)
    assert (int(count), int(calls)) == (7, 3)

    def losing():
        count.assign_add(1)
        jax.debug.callback(lambda: count.assign(0))

    with pytest.raises(Exception, match="one write would be lost"):
        strategy.run(losing)
    assert int(count) == 7
