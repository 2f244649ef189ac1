"""Many small Variables share a buffer, which must change nothing that a user can see."""

import functools
import gc
import itertools
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import (
    assert_close,
    lowered,
    mirrored,
    mlp_batches,
    mlp_params,
    recording_compiles,
    row_losses,
    train_plain,
    variable,
)

import replicax as rx
from replicax.core import jax_compat
from replicax.variables import packs

SIZES = (5, 6, 4, 7, 4, 6, 5, 4, 3)
PARAMS = mlp_params(SIZES)
ADAM = optax.adam(0.01, eps=1e-3)


def _counters(strategy, count=10):
    with strategy.scope():
        return [rx.Variable(np.full(2, i, "f4")) for i in range(count)]


def _adding(variables):
    def add_one():
        for each in variables:
            each.assign(each.value + 1)

    return add_one


def _firsts(variables):
    return [float(each.numpy()[0]) for each in variables]


def _packs(variables):
    return {each._storage.shared_pack for each in variables}


def _training(strategy, params):
    with strategy.scope():
        optimizer = rx.Optimizer(ADAM, params)

    def step(batch):
        def loss(p):
            return rx.compute_average_loss(row_losses(p, batch))

        optimizer.apply_gradients(jax.grad(loss)(jax.tree.map(lambda x: x, params)))

    return optimizer, step


def test_the_program_is_that_of_one_variable_with_as_many_leaves():
    strategy = mirrored(2)
    (batch,) = strategy.distribute_dataset(mlp_batches([4], SIZES))
    one = variable(strategy, PARAMS)
    by_layer = [variable(strategy, layer) for layer in PARAMS]
    by_array = jax.tree.map(lambda x: variable(strategy, x), PARAMS)
    texts = [lowered(strategy, _training(strategy, x)[1], batch) for x in (one, by_layer, by_array)]
    assert texts[0] == texts[1] == texts[2]


@pytest.mark.slow
def test_training_in_each_way_with_evaluations_and_a_checkpoint(tmp_path):
    strategy, batches = mirrored(2), mlp_batches([4, 4, 4, 4, 4, 3], SIZES)
    params = jax.tree.map(lambda x: variable(strategy, x), PARAMS)
    dataset = list(strategy.distribute_dataset(batches))

    def evaluate(batch):
        return row_losses(params, batch)

    strategy.run(evaluate, (dataset[0],))  # It packs them in the order in which it reads them.
    optimizer, step = _training(strategy, params)
    manager = rx.CheckpointManager(tmp_path, {"params": params, "optimizer": optimizer})
    strategy.run(step, (dataset[0],))
    manager.save(1)
    strategy.run(step, (dataset[0],))
    manager.restore()
    strategy.run_steps(step, iter(dataset[1:]), 2)
    rx.function(lambda batch: strategy.run(step, (batch,)))(dataset[3])
    strategy.jit(step)(dataset[4])
    strategy.run(step, (dataset[5],))
    want = train_plain(ADAM, PARAMS, batches)
    assert_close(jax.tree.map(np.asarray, params), want, atol=1e-5)
    losses = strategy.gather(strategy.run(evaluate, (dataset[0],)), axis=0)
    assert_close(losses, row_losses(want, batches[0]), atol=1e-4)


@pytest.mark.slow
def test_any_order_of_steps_on_subsets_reads_and_writes():
    strategy, rng = mirrored(2), np.random.default_rng(0)
    want = [[rng.integers(9, size=(i % 3, 2)[i % 3 == 0 :]).astype("f4")] for i in range(20)]
    want[3] += [np.float32(1)] * 8  # This one has packs of its own.
    want[5].append(np.int32(1))  # And this one can join none.
    variables = [variable(strategy, arrays) for arrays in want]

    def step_on(written, read):
        def step():
            total = sum(x.sum() for i in read for x in variables[i].value) % 3
            for i in written:
                variables[i].assign([(x + total + 1).astype(x.dtype) for x in variables[i].value])

        return step

    uses = [([2], [3]), (range(12), [15]), ([1, 2, 7, 19], range(8, 20)), (range(20), [0])]
    calls = [functools.partial(strategy.run, step_on(*use)) for use in uses]
    calls += [rx.function(call) for call in calls[1:3]]
    uses, held = uses + uses[1:3], []
    for action in [*range(6), *rng.integers(9, size=80)]:
        chosen = rng.permutation(20)[: rng.choice([1, 2, 15])]
        if action < 6:
            calls[action]()
            total = sum(x.sum() for i in uses[action][1] for x in want[i]) % 3
            for i in uses[action][0]:
                want[i] = [(x + total + 1).astype(x.dtype) for x in want[i]]
        for i in chosen if action >= 6 else ():
            if action == 6:
                held.append((variables[i].value, want[i]))
            elif action == 7:
                want[i] = [x - x + x.dtype.type(i) for x in want[i]]
                variables[i].assign(want[i])
            else:
                variables[i].assign_add([np.ones_like(x) for x in want[i]])
                want[i] = [x + 1 for x in want[i]]
    assert len(_packs(variables) - {None}) == 2
    for got, arrays in [*held, *zip((v.numpy() for v in variables), want)]:
        assert_close(got, arrays, rtol=0, atol=0)
    with recording_compiles() as compiles:
        for call in calls:
            call()
    assert not {"step", "run"} & set(compiles)


def test_dropped_variables_leave_the_rest_and_the_last_frees_the_buffer():
    strategy = mirrored(2)
    variables = _counters(strategy)
    strategy.run(_adding(variables))
    variables[0].assign([5, 5])
    del variables[:7]
    gc.collect()
    strategy.run(_adding(variables))
    assert _firsts(variables) == [9, 10, 11]
    (pack,) = _packs(variables)
    buffer = weakref.ref(pack.buffer)
    variables.clear()
    assert buffer() is None


def test_a_variable_that_is_dropped_before_its_pack_is_filled():
    strategy = mirrored(2)
    variables = _counters(strategy)
    rx.Optimizer(optax.sgd(0.1), variables)
    del variables[4]
    gc.collect()
    strategy.run(_adding(variables))
    assert _firsts(variables) == [1, 2, 3, 4, 6, 7, 8, 9, 10]


def test_explain_moves_nothing_and_a_donated_value_is_not_lost():
    strategy = mirrored(2)
    variables, packed = _counters(strategy), variable(strategy, [np.ones(2, "f4")] * 8)
    step = _adding(variables)
    rx.explain(strategy, step)
    assert _packs(variables) == {None}
    strategy.run(step)
    variables[1].assign([7, 7])
    given = [variables[0].value, variables[1].value, packed.value[0]]
    strategy.jit(lambda xs: [-x for x in xs], donate_argnums=0)(given)
    strategy.run(step)
    assert _firsts(variables[:3]) == [2, 8, 4]
    assert packed.numpy()[0].tolist() == [1, 1]


def test_threads_that_write_different_members_lose_nothing():
    strategy = mirrored(2)
    variables = _counters(strategy)
    strategy.run(_adding(variables))
    first, second = _adding(variables[:4]), _adding(variables[4:9])
    jobs = [lambda: strategy.run(first), lambda: strategy.run(second)]
    jobs.append(lambda: variables[9].assign_add([1, 1]).numpy())
    threads = [threading.Thread(target=lambda job=job: [job() for _ in range(40)]) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert _firsts(variables) == list(range(41, 51))


@pytest.mark.parametrize("with_a_step", [False, True])
def test_another_member_is_written_while_a_step_with_a_callback_runs(with_a_step, monkeypatch):
    from replicax.tracing.exchange import Exchange

    strategy = mirrored(2)
    variables = _counters(strategy)
    strategy.run(_adding(variables))
    give_back, other = Exchange.give_back, _adding(variables[8:])

    def after_the_writes(*args):
        variables[7].assign([70, 70])
        if with_a_step:
            strategy.run(other)
        give_back(*args)

    def step():
        jax.debug.callback(lambda: None)
        _adding(variables[:2])()

    monkeypatch.setattr(Exchange, "give_back", after_the_writes)
    strategy.run(step)
    assert _firsts(variables) == [2, 3, 3, 4, 5, 6, 7, 70, 9 + with_a_step, 10 + with_a_step]


def test_a_callback_reads_packed_variables_with_no_program(monkeypatch):
    strategy, seen = mirrored(2), []
    variables, packed = _counters(strategy), variable(strategy, [np.ones(2, "f4")] * 8)
    packed.assign([np.full(2, i, "f4") for i in range(8)])

    def read():
        seen.append([*_firsts(variables), *(x[0] for x in packed.numpy())])

    def step():
        jax.debug.callback(read)
        _adding(variables)()

    strategy.run(lambda: packed.assign([x + 1 for x in packed.value]).value)
    on_this_host = packs.on_this_host

    def refusing(*args):
        assert not jax_compat.is_in_callback(), "With larger arrays, this would wait for ever."
        return on_this_host(*args)

    monkeypatch.setattr(packs, "on_this_host", refusing)
    for _ in range(2):
        strategy.run(step)
    assert seen == [[*range(i, i + 10), *range(1, 9)] for i in (0, 0, 1, 1)]


@pytest.mark.parametrize("in_host_memory", [True, False])
def test_members_of_many_shapes_are_read_and_assigned(in_host_memory, monkeypatch):
    """On CPU that compiles nothing. Other devices, and results still to come, need programs."""
    monkeypatch.setattr(packs, "are_in_host_memory", lambda *_: in_host_memory)
    strategy, want = mirrored(2), [np.arange(i % 3 + 1) + i / 7 for i in range(8)]
    with jax.enable_x64(True):
        variables = [variable(strategy, x) for x in want]
        step = _adding(variables)
        strategy.run(step)
        with recording_compiles() as compiles:
            for i in (1, 6):
                variables[i].assign(-variables[i].numpy())
                want[i] = -want[i] - 2
            strategy.run(step)
    assert bool(compiles) != in_host_memory
    assert_close([each.numpy() for each in variables], [x + 2 for x in want], 1e-12, 0)


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_whole_steps():
    strategy = mirrored(2)
    files = ("shared_packs.py", "exchange.py", "buffers.py")

    def interrupted(call, line):
        """Whether `call` was stopped at this line of the code that moves buffers."""
        lines = itertools.count()

        def tracer(frame, event, _):
            if not frame.f_code.co_filename.endswith(files):
                return None
            if frame.f_code.co_name in ("release", "remove", "arrays", "arrays_of"):
                return None  # Python itself would skip the ends of their `with` blocks.
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    variables = _counters(strategy, 8)
    step = _adding(variables)
    for line in itertools.count():
        before = _firsts(variables)
        variables[2].assign_add([10, 10])
        before[2] += 10
        was_stopped = interrupted(lambda: strategy.run(step), line)
        assert set(np.subtract(_firsts(variables), before)) in ({0}, {1})
        if not was_stopped:
            break
    assert line > 20
    for line in range(0, 100, 7):
        fresh = _counters(strategy, 8)
        interrupted(lambda fresh=fresh: rx.Optimizer(optax.sgd(0.1), fresh), line)
        assert _firsts(fresh) == list(range(8))
    assert float(strategy.reduce("mean", strategy.run(lambda: jnp.sum(sum(fresh))))) == 56
