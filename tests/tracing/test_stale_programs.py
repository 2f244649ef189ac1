"""A cached program is used only while its function means the same Variables and settings."""

import collections
import contextvars
import dataclasses
import functools
import gc
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import mirrored, variable

import replicax as rx


class Slotted:
    __slots__ = ("w",)


def routes():
    """Functions that each give a Variable, and functions that make them give another."""

    class Holder:
        w = None

        @classmethod
        def shared(cls):
            return cls.w

    module, held, slotted = types.ModuleType("elsewhere"), Holder(), Slotted()
    exec("def get(): return w", vars(module))
    items, table, grown, queue, by_object = [None], {"a": {}}, [], collections.deque([0], 1), {}
    partial = functools.partial(lambda w: w, w=None)

    def by_default(w=None):
        return w

    return [
        (lambda: held.w, functools.partial(setattr, held, "w")),
        (lambda: Holder.shared(), functools.partial(setattr, Holder, "w")),
        (lambda: slotted.w, functools.partial(setattr, slotted, "w")),
        (lambda: module.get(), functools.partial(setattr, module, "w")),
        (lambda: items[0], functools.partial(items.__setitem__, 0)),
        (lambda: table["a"]["w"], lambda w: table.update(a={"w": w})),
        (lambda: grown[-1], grown.append),
        (lambda: queue[0], queue.append),
        (lambda: by_object[Slotted], functools.partial(by_object.__setitem__, Slotted)),
        (partial, lambda w: partial.keywords.update(w=w)),
        (by_default, lambda w: setattr(by_default, "__defaults__", (w,))),
    ]


def caller(way, strategy, step):
    """Calls `step(x)` once, in one of the four ways."""
    compiled = {"function": rx.function(step), "jit": strategy.jit(step)}.get(way)
    if way == "run_steps":
        return lambda: strategy.run_steps(step, iter([1.0]), 1)
    return lambda: compiled(1.0) if compiled else strategy.run(step, (1.0,))


@pytest.mark.parametrize("route", range(len(routes())))
def test_every_route_leads_to_the_present_variable(route):
    strategy, (get, put) = mirrored(2), routes()[route]
    call = caller("run", strategy, lambda x: get().assign_add(x))
    # Made beforehand, so only the route itself can show the change.
    variables = [variable(strategy, 0.0) for _ in range(2)]
    for w in (*variables, variables[1]):
        put(w)
        call()
    assert list(map(float, variables)) == [1, 2]


@pytest.mark.parametrize("way", ["run", "run_steps", "function", "jit"])
@pytest.mark.parametrize("hidden", [False, True], ids=["attribute", "thread-local"])
def test_a_variable_made_anew_is_the_one_that_is_trained(way, hidden):
    strategy, folds = mirrored(2), []
    holder = threading.local() if hidden else types.SimpleNamespace()
    call = caller(way, strategy, lambda x: holder.w.assign_add(x))
    for _ in range(2):
        folds.append(variable(strategy, 0.0))
        holder.w = folds[-1]
        call(), call()
    assert list(map(float, folds)) == [2, 2]


@pytest.mark.slow
def test_a_compiled_method_follows_its_optimizer_whenever_the_old_one_is_collected():
    strategy = mirrored(2)

    @dataclasses.dataclass(eq=False)
    class Trainer:
        def reset(self):
            with strategy.scope():
                self.w = rx.Variable(0.0)
                self.optimizer = rx.Optimizer(optax.sgd(1.0), self.w)
            self.optimizer.cycle = self.optimizer

        def step(self):
            self.optimizer.apply_gradients(jnp.float32(1))

        @rx.function
        def train(self):
            strategy.run(self.step)

    trainer = Trainer()
    gc.disable()
    try:
        for _ in range(2):
            trainer.reset()
            trainer.train()
            gc.collect()
            trainer.train()
            assert float(trainer.w) == -4
    finally:
        gc.enable()


def test_other_variables_cost_no_trace_and_models_in_turn_one_each():
    strategy, traces, holder = mirrored(2), [], types.SimpleNamespace()
    models = [variable(strategy, 0.0) for _ in range(2)]

    def step():
        traces.append(None)
        holder.w.assign_add(1.0)

    for holder.w in models * 3:
        variable(strategy, 1)
        strategy.run(step)
    assert (len(traces), *map(float, models)) == (2, 3, 3)


def test_a_new_variable_that_the_step_can_reach_but_does_not_use_compiles_nothing():
    strategy, holder = mirrored(2), types.SimpleNamespace()
    holder.w, programs = variable(strategy, 0.0), set()

    def step():
        holder.w.assign_add(1.0)

    for _ in range(3):
        holder.best = variable(strategy, holder.w.value)
        strategy.run(step)
        programs.add(strategy._program(step, rx.tracing.arguments.Arguments((), None)))
    assert (len(programs), float(holder.w)) == (1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "function", "jit"])
def test_the_settings_of_jit_keep_programs_apart(way):
    strategy, mine = mirrored(1), jax.make_user_context(default_value=1.0)

    def draw(x):
        return mine.value * jax.random.normal(jax.random.key(0), (4,)) + jnp.ones((1, 1)) * x

    call = caller(way, strategy, draw)
    with jax.numpy_rank_promotion("allow"):
        for setting in (mine(1.0), jax.threefry_partitionable(False), mine(2.0)):
            with setting:
                np.testing.assert_allclose(call(), jax.jit(draw)(1.0), atol=1e-6)
    with pytest.raises(ValueError, match="rank_promotion"):
        call()


def test_a_step_is_traced_once_for_all_the_functions_that_run_it():
    strategy, traces = mirrored(2), []

    def step():
        traces.append(None)

    strategy.run(step)
    for _ in range(2):
        rx.function(lambda: strategy.run(step))()
    assert len(traces) == 1


def test_a_variable_swapped_in_the_state_of_a_thread_or_a_context_is_the_one_written():
    strategy = rx.MirroredStrategy(jax.devices()[:2])
    of_thread, of_context = threading.local(), contextvars.ContextVar("weight")
    with strategy.scope():
        weights = [rx.Variable(0.0), rx.Variable(0.0)]
    steps = (lambda: of_thread.weight.assign_add(1.0), lambda: of_context.get().assign_add(2.0))
    for weight in weights:
        of_thread.weight = weight
        of_context.set(weight)
        for step in steps:
            strategy.run(step)
    assert [float(weight) for weight in weights] == [3, 3]
