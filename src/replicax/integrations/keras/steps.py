"""Runs a Keras model's training, test and prediction steps on its strategy."""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import keras

from replicax import jaxprs
from replicax.core import pacing
from replicax.core.context import entered
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.core.values import PerReplica
from replicax.integrations.keras import batches, datasets, keras_compat, ownership, weights
from replicax.integrations.keras.gathering import TaskCount, running
from replicax.integrations.keras.keras_compat import ModelState, StepFunction
from replicax.integrations.keras.ownership import ModelCall
from replicax.multihost.fingerprints import is_local
from replicax.multihost.startup import current_hosts
from replicax.tracing.global_view import rows

# One step of Keras: from the state and a batch to logs or predictions, and the new state.
Step = Callable[[ModelState, Any], tuple[Any, ModelState]]

# Models that have a step for one device. Their weights may yet move, as part of another model.
_have_plain_steps: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def call_model(original: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Runs `fit` or one of its kin, and tells the hooks inside which strategy it is for."""
    strategy, name = ownership.strategy_for_call(model), original.__name__
    call = ModelCall(strategy, is_on_batch=name.endswith("_on_batch"))
    if strategy is None:
        if name in ("fit", "train_on_batch"):
            ownership.warn_if_left_out(model)
        with ownership.during(call):
            return original(model, *args, **kwargs)
    if model in _have_plain_steps:
        _have_plain_steps.remove(model)
        model.train_function = model.test_function = model.predict_function = None
    if call.is_on_batch:
        args, kwargs = _with_whole_batch(original, args, kwargs, strategy._replicas)
    with ownership.during(call), _without_keras_distribution():
        if not getattr(getattr(model, "optimizer", None), "built", True):
            weights.place_variables(model, strategy)  # Before the slots copy the weights' layouts.
        try:
            return outside_user_mesh(original)(model, *args, **kwargs)
        except BaseException:
            if call.has_begun:  # After an error, `evaluate` and `predict` would lose the weights.
                keras_compat.sync_variables(model)
            raise


@contextlib.contextmanager
def _without_keras_distribution() -> Iterator[None]:
    """Under a distribution of its own, Keras would give each host other batches."""
    found = keras.distribution.distribution()
    if found is None:
        yield
        return
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(found)


def _with_whole_batch(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], replicas: ReplicaMesh
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `*_on_batch` method, which may be a distributed dataset's batch."""
    if not any(isinstance(x, PerReplica) for x in jax.tree.leaves((args, kwargs))):
        return args, kwargs
    given = inspect.signature(method).bind(None, *args, **kwargs).arguments
    del given["self"]
    data = {name: given[name] for name in ("x", "y", "sample_weight") if name in given}
    given.update(datasets.joined(data, replicas))
    if given.get("class_weight") is not None and given.get("sample_weight") is None:
        y, class_weight = given.get("y"), given.pop("class_weight")
        given["sample_weight"] = datasets.weights_of_classes(y, class_weight, replicas)
    return (), given


def read_state(original: Callable[..., ModelState], model: keras.Model, **parts: bool) -> Any:
    """By the first step Keras has built everything, so all variables can be brought together."""
    call = ownership.calls.innermost
    if call is not None and not call.has_begun:
        call.has_begun = True
        weights.place_variables(model, call.strategy)
    if call is None or call.strategy is None:
        return original(model, **parts)
    return keras_compat.read_state_and_keep_it(model, parts)


def make_name_scope(original: Callable[..., None], scope: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the layers' names out of programs that gloo runs, which matches them by their hash.

    Keras numbers all layers of a process, so a host that has made one more would wait for ever.
    """
    original(scope, *args, **kwargs)
    if current_hosts().count > 1 and jax.default_backend() == "cpu":
        keras_compat.hide_from_jax(scope)


def make_function(
    original: Callable[..., StepFunction],
    model: keras.Model,
    step: Step,
    out_shardings: Any = None,
    concatenate_outputs: bool = False,
) -> StepFunction:
    strategy = ownership.strategy_of(model)
    if strategy is None:
        _have_plain_steps.add(model)
        return original(model, step, out_shardings, concatenate_outputs)
    compile_step = functools.partial(original, model, concatenate_outputs=concatenate_outputs)
    return DistributedStep(model, step, compile_step, strategy._replicas, concatenate_outputs)


class DistributedStep:
    """A model's `train_function`, `test_function` or `predict_function` on a strategy."""

    def __init__(
        self,
        model: keras.Model,
        step: Step,
        compile_step: Callable[[Step, Any], StepFunction],
        replicas: ReplicaMesh,
        predicts: bool,
    ) -> None:
        self._step, self._compile_step = step, compile_step
        self._replicas, self._predicts = replicas, predicts
        self._is_compiled = bool(model.jit_compile and not model.run_eagerly)
        self._steps_per_execution = model.steps_per_execution
        self._functions: dict[Hashable, StepFunction] = {}  # By the state's shardings.
        self._latest: tuple[Hashable, StepFunction] | None = None

    def __call__(self, state: ModelState, iterator: Iterator[Any]) -> tuple[Any, ModelState]:
        call = ownership.calls.innermost
        if call and call.strategy:
            self._replicas = call.strategy._replicas
        replicas, batch = self._replicas, next(iterator)
        stacks_batches = self._steps_per_execution > 1
        if stacks_batches and call and call.is_on_batch:
            batch = keras_compat.BatchList([batch])
        place = functools.partial(batches.place_rest, replicas=replicas, may_pad=self._is_compiled)
        if isinstance(batch, keras_compat.BatchList):
            batch = keras_compat.BatchList([place(each, 0) for each in batch])
        elif stacks_batches and (unstacked := self._unstacked(batch)):
            batch = keras_compat.BatchList([place(each, 0) for each in unstacked])
        else:
            batch = place(batch, int(stacks_batches))
        if replicas.hosts.count > 1:
            TaskCount.steps += 1
            replicas.hosts.announce(self._describe(state, batch))
        results, state = self._function(state, call)(state, iter([batch]))
        if pacing.is_needed(replicas):
            pacing.keep_pace(results)
        if not self._is_compiled and replicas.hosts.count > 1:
            results = jax.tree.map(self._on_all_hosts, results)
        return results, state

    def _unstacked(self, stack: Any) -> list[Any]:
        """The batches of a stack that is too short for the compiled loop, or else nothing."""
        count = jax.tree.leaves(stack)[0].shape[0]
        if count == self._steps_per_execution:
            return []
        return [jax.tree.map(operator.itemgetter(i), stack) for i in range(count)]

    def _on_all_hosts(self, x: Any) -> Any:
        return x if is_local(x) else self._replicas.place(x, self._replicas.replicated)

    def _describe(self, state: ModelState, batch: Any) -> str:
        kind = "predict" if self._predicts else "train" if len(state) == 4 else "evaluate"
        listed = list(batch) if isinstance(batch, keras_compat.BatchList) else batch
        types = ", ".join(batches.describe(listed))
        return f"{kind} a Keras model of {sum(map(len, state))} arrays on {types}"

    def _function(self, state: ModelState, call: ModelCall | None) -> StepFunction:
        """Layers may be frozen or moved between two calls, so each call looks at the state anew."""
        key = (call, *map(len, state))
        if self._latest is None or self._latest[0] != key:
            shardings = tuple([x.sharding for x in part] for part in state)
            name = tuple(map(tuple, shardings))
            if name not in self._functions:
                self._functions[name] = self._compile(shardings)
            self._latest = key, self._functions[name]
        return self._latest[1]

    def _compile(self, shardings: tuple[list[jax.sharding.Sharding], ...]) -> StepFunction:
        replicas = self._replicas
        is_sharded = not all(x.is_fully_replicated for part in shardings for x in part)

        def whole_step(state: ModelState, batch: Any) -> tuple[Any, ModelState]:
            # The step sees the whole batch, so to replicax's own functions it is one replica.
            with entered(strategy=None, in_scope=False), running(is_step=True):
                results, state = self._step(state, batch)
            return results, tuple(map(list, state))

        def step(state: ModelState, batch: Any) -> tuple[Any, ModelState]:
            batch = batches.without_padding(batch, replicas)
            if is_sharded and self._is_compiled:
                with jax.sharding.use_abstract_mesh(replicas.mesh.abstract_mesh):
                    return _with_rows_split(whole_step, state, batch, replicas)
            return whole_step(state, batch)

        # On one host, predictions can stay where they were computed.
        results = None if self._predicts and replicas.hosts.count == 1 else replicas.replicated
        return self._compile_step(step, (results, shardings))


def _with_rows_split(
    step: Step, state: ModelState, batch: Any, replicas: ReplicaMesh
) -> tuple[Any, ModelState]:
    """Runs a step with its activations split by rows. XLA might shard them like the weights."""

    def with_more_rows(x: jax.Array) -> jax.ShapeDtypeStruct:
        shape = (x.shape[0] + replicas.size, *x.shape[1:]) if x.ndim else ()
        return jax.ShapeDtypeStruct(shape, x.dtype)

    traced, types = jax.make_jaxpr(step, return_shape=True)(state, batch)
    try:
        probe = jax.make_jaxpr(step)(state, jax.tree.map(with_more_rows, batch))
    except Exception:  # The model fixes its batch size. The result is the same without constraints.
        probes = []
    else:
        probes = [(probe, replicas.axes)]
    constraints = rows.find_constraints(traced, probes)
    if constraints:
        traced = rows.with_constraints(traced, constraints)
    results = jaxprs.evaluate(traced, jax.tree.leaves((state, batch)))
    return jax.tree.unflatten(jax.tree.structure(types), results)
