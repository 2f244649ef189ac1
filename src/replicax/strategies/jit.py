"""What `Strategy.jit` returns."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import PartitionSpec

from replicax.core.context import ContextFields, current
from replicax.core.mesh import ReplicaMesh, axis_names_in, in_new_buffers
from replicax.core.nnx_graph import is_nnx_object
from replicax.tracing.cache import ProgramCache
from replicax.tracing.global_view.arguments import GlobalArguments, Selection, freeze
from replicax.tracing.global_view.step import GlobalStep
from replicax.tracing.program import Program
from replicax.variables.buffers import BufferStorage
from replicax.variables.storage import VariableStorage

_RECENT_SIGNATURES = 3  # Enough for a full batch, a short one and an evaluation mode.


class RunsGlobalSteps(Protocol):
    """What a `JitStep` needs of its strategy."""

    _global_programs: ProgramCache

    @property
    def _replicas(self) -> ReplicaMesh: ...
    def _require_cross_replica(self, caller: str) -> None: ...
    def _runs_eagerly(self) -> bool: ...
    def _global_context(self) -> ContextFields: ...
    def _live_storages(self) -> list[VariableStorage]: ...


@dataclasses.dataclass(frozen=True)
class JitOptions:
    static: Selection = dataclasses.field(default_factory=Selection)
    donated: Selection = dataclasses.field(default_factory=Selection)
    batch_spec: PartitionSpec | None = None
    row_axis: int = 0


def check_batch_spec(batch_spec: object, replicas: ReplicaMesh) -> None:
    if not isinstance(batch_spec, PartitionSpec):
        raise TypeError(
            f"`batch_spec` must be a `PartitionSpec`, such as P('data', 'sequence'), but is "
            f"{batch_spec!r:.80}."
        )
    names, known = (
        [n for entry in batch_spec for n in axis_names_in(entry)],
        replicas.mesh.axis_names,
    )
    if wrong := [name for name in names if name not in known or names.count(name) > 1]:
        raise ValueError(
            f"`batch_spec` is {batch_spec}, which cannot use the axis {wrong[0]!r} like that. Use "
            f"each of the mesh's axes {known} at most once, and no other."
        )


def jit_step(
    strategy: RunsGlobalSteps, fn: Callable[..., Any], options: JitOptions
) -> Callable[..., Any]:
    """An NNX object that `fn` is bound to becomes an argument, or its arrays would be constants."""
    method = fn.__call__ if is_nnx_object(fn) else fn  # type: ignore[operator]
    if not (isinstance(method, types.MethodType) and is_nnx_object(method.__self__)):
        return JitStep(strategy, fn, options)
    static, donated = options.static.after_self(), options.donated.after_self()
    options = dataclasses.replace(options, static=static, donated=donated)
    return functools.partial(JitStep(strategy, method.__func__, options), method.__self__)


class JitStep:
    """A step in the global view. Call it as you would the function itself."""

    def __init__(
        self, strategy: RunsGlobalSteps, fn: Callable[..., Any], options: JitOptions
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.strategy, self.fn, self.options = strategy, fn, options
        self._recent: list[GlobalArguments] = []
        self._numbers_are_static = False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitStep, (self.strategy, self.fn, self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.replica is not None and self._runs_inline():
            return self.fn(*args, **kwargs)
        self.strategy._require_cross_replica("strategy.jit")
        return self.call_frozen(*freeze(self.options.static, args, kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments, to inspect. It takes flat arrays, so call the step."""
        return self.prepare(*freeze(self.options.static, args, kwargs))[1].lower()

    def _runs_inline(self) -> bool:
        """Whether the caller already sees the whole batch."""
        if current.replica is None or current.replica.num_replicas_in_sync == 1:
            return True
        raise RuntimeError(
            "A `strategy.jit` step is called inside `strategy.run`, where it would see only one "
            "replica's rows. Call the step directly, or give `run_steps` the step itself or a "
            "`functools.partial` of it."
        )

    def call_frozen(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call whose static arguments are marked already."""
        if self.strategy._runs_eagerly():
            arguments = self._arguments(args, kwargs)
            if arguments.has_equinox_numbers:
                arguments = self._with_static_numbers(args, kwargs)
            form, *outputs = self.step(self.fn, arguments).run_eagerly()
        else:
            arguments, program = self.prepare(args, kwargs)
            form, *outputs = self._run(program, arguments)
        return arguments.with_columns(form.finish(arguments.state.graph, *outputs))

    def prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[GlobalArguments, Program]:
        arguments = self._arguments(args, kwargs)
        try:
            return arguments, self._program(arguments)
        except Exception:
            # Numbers are traced, so that a new one compiles nothing. But a step that was written
            # for `eqx.filter_jit` may need their values, and JAX has many errors for that.
            if self._numbers_are_static or not arguments.has_equinox_numbers:
                raise
        arguments = self._with_static_numbers(args, kwargs)
        program = self._program(arguments)
        self._numbers_are_static, self._recent = True, []
        return arguments, program

    def _with_static_numbers(self, args: Sequence[Any], kwargs: dict[str, Any]) -> GlobalArguments:
        return GlobalArguments(args, kwargs, self.strategy._replicas, self.options.donated, True)

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> GlobalArguments:
        for recent in self._recent:
            if (found := recent.again(args, kwargs)) is not None:
                return found
        replicas, donated = self.strategy._replicas, self.options.donated
        found = GlobalArguments(args, kwargs, replicas, donated, self._numbers_are_static)
        self._recent = [found.template(), *self._recent][:_RECENT_SIGNATURES]
        return found

    def _program(self, arguments: GlobalArguments) -> Program:
        key = self.options.batch_spec, self.options.row_axis
        return self.strategy._global_programs.program(self.fn, arguments, self._build, key)

    def _build(self, fn: Callable[..., Any], arguments: Any) -> Program:
        return self.step(fn, arguments).build()

    def step(self, fn: Callable[..., Any], arguments: GlobalArguments) -> GlobalStep:
        options, context = self.options, self.strategy._global_context
        return GlobalStep(fn, arguments, context, options.batch_spec, options.row_axis)

    def _run(self, program: Program, arguments: GlobalArguments) -> Any:
        values = list(arguments.arrays)
        if self.options.donated.numbers or self.options.donated.names:
            self._spare_variables(values)
        try:
            return program(values, arguments.to_place)
        except (RuntimeError, ValueError) as error:
            for index, x in zip(arguments.arrays_at, arguments.arrays):
                is_real = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
                if is_real and x.is_deleted():
                    raise RuntimeError(
                        f"The argument {arguments.path(index)} is an array that was donated to an "
                        "earlier call, and is deleted. Pass the array that the step returned, or "
                        "leave it out of `donate_argnums`."
                    ) from error
            raise

    def _spare_variables(self, values: list[Any]) -> None:
        """Copies what is a Variable's own buffer, as `variable.value` may be, before donation."""
        lent = [
            s for s in self.strategy._live_storages() if isinstance(s, BufferStorage) and s.lent
        ]
        held = {id(x) for storage in lent for x in storage.held_arrays()}
        for i, x in enumerate(values) if held else ():
            if id(x) in held:
                (values[i],) = in_new_buffers([x])
