"""`Strategy.run` with no tracing. Collectives and Variables still go through compiled programs."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex

from replicax.core import arrays, jax_compat, jax_settings
from replicax.core.context import ContextFields, entered
from replicax.core.key_bits import from_bits, to_bits
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.values import PerReplica, ReplicaSpec, per_replica_from
from replicax.jaxprs.markers import Note, mark
from replicax.tracing.arguments import Arguments
from replicax.tracing.eager.turns import Meeting, ReplicaThread, run_in_turns
from replicax.tracing.step import build_step
from replicax.tracing.trace import Results
from replicax.variables.storage import VariableStorage
from replicax.variables.trace_state import TraceState, active_trace

_patching = threading.RLock()


def _unplaced(x: Any) -> jax.Array:
    """A copy on no particular device, which can be used with any other array."""
    return from_bits(jnp.asarray(np.asarray(to_bits(x))), x.dtype)


def _own_thread() -> ReplicaThread:
    thread = threading.current_thread()
    if not isinstance(thread, ReplicaThread):
        raise RuntimeError("A collective is called outside the step's own thread.")
    return thread


class EagerState(TraceState):
    """One replica's real shards of the Variables. They are stored only if the step ends well."""

    def __init__(self, step: "EagerStep", is_even: bool) -> None:
        lengths = None if is_even else step.lengths_on_replicas
        super().__init__(step.replicas, is_step=True, lengths_on_replicas=lengths)
        self._step = step

    def read(self, storage: VariableStorage) -> list[Any]:
        if storage not in self._values:
            thread = _own_thread()
            self._values[storage] = thread.ask(lambda: self._step.load(storage))[thread.replica]
        return list(self._values[storage])

    def write(self, storage: VariableStorage, values: Sequence[Any]) -> None:
        values = mark(jax.lax.stop_gradient(list(values)), Note.LOCAL_WRITE, storage.name)
        if any(isinstance(x, jax.core.Tracer) for x in values):
            raise RuntimeError(
                f"{storage.name} is written inside a function that JAX traces even under "
                "`jax.disable_jit`, such as that of `jax.checkpoint`. Write it outside."
            )
        self._values[storage], self.written[storage] = values, None


class EagerStep:
    """One call of a step."""

    def __init__(self, replicas: ReplicaMesh, new_context: Callable[[], ContextFields]) -> None:
        self.replicas, self._new_context = replicas, new_context
        self._loaded: dict[VariableStorage, dict[int, list[jax.Array]]] = {}

    @outside_user_mesh
    def run(self, fn: Callable[..., Any], arguments: Arguments) -> Any:
        replicas, kinds = self.replicas, arguments.array_kinds
        specs = [kind.on(replicas) for kind in kinds if isinstance(kind, ReplicaSpec)]
        by_replica = self._by_replica(
            [
                k.wrap(x) if isinstance(k, ReplicaSpec) else x
                for k, x in zip(kinds, arguments.arrays)
            ]
        )
        settings = jax_settings.current_settings()
        config: Any = jax.config
        checks = config.jax_debug_nans, config.jax_debug_infs
        states: dict[int, EagerState] = {}

        def on_replica(replica: int) -> tuple[Results, list[Any]]:
            state = states[replica] = EagerState(self, all(spec.is_even for spec in specs))
            args, kwargs = arguments.with_arrays(by_replica[replica])
            with (
                jax_settings.using_settings(settings),
                jax.disable_jit(),
                jax.debug_nans(checks[0]),
                jax.debug_infs(checks[1]),
                entered(**self._new_context()),
                entered(trace_state=state),
            ):
                return Results.of(fn(*args, **kwargs))

        threads = [ReplicaThread(i, functools.partial(on_replica, i)) for i in by_replica]
        sizes = {axis: replicas.mesh.shape[axis] for axis in replicas.axes}
        with _patching, jax_compat.collectives_on_real_arrays(sizes, self._collective):
            outcomes = run_in_turns(threads)
        if len({results.tree for results, _ in outcomes}) > 1:
            raise ValueError("The replicas return different structures. Return the same on all.")
        self._store(list(states.values()))
        columns = zip(*(values for _, values in outcomes))
        return outcomes[0][0].build([self._distributed(column) for column in columns])

    def _by_replica(self, values: Sequence[Any]) -> dict[int, list[jax.Array]]:
        def own(x: Any, position: int) -> Any:
            if isinstance(x, PerReplica):
                return _unplaced(x.values[position])
            return jnp.asarray(x) if isinstance(x, arrays.NUMBER_TYPES) else _unplaced(x)

        replicas = enumerate(self.replicas.local_devices)
        return {replica: [own(x, position) for x in values] for position, replica in replicas}

    def _distributed(self, values: Sequence[jax.Array]) -> Any:
        if self.replicas.size == 1:
            return self.replicas.place(values[0], self.replicas.replicated)
        return per_replica_from(self.replicas, values, "The step's result")

    def _compiled(self, fn: Callable[..., Any], *args: Any) -> Any:
        arguments = Arguments(args, None)
        return build_step(fn, arguments, self.replicas, self._new_context).call(arguments)

    def load(self, storage: VariableStorage) -> dict[int, list[jax.Array]]:
        """What each local replica holds of a Variable."""
        if storage not in self._loaded:
            held = self._compiled(lambda: active_trace().read(storage))
            self._loaded[storage] = self._by_replica(held)
        return self._loaded[storage]

    def _store(self, states: Sequence[EagerState]) -> None:
        written = list(dict.fromkeys(storage for state in states for storage in state.written))
        new = []
        for storage in written:
            by_replica = [
                state._values[storage] if storage in state.written else self.load(storage)[replica]
                for state, replica in zip(states, self.replicas.local_devices)
            ]
            for layout, column in zip(storage.layouts, zip(*by_replica)):
                if (
                    layout.is_mirrored
                    and len({np.asarray(to_bits(x)).tobytes() for x in column}) > 1
                ):
                    raise ValueError(
                        f"{storage.name} is mirrored, but the replicas have written different "
                        "values to it. Combine them first with `ctx.all_reduce`, give the Variable "
                        "an `aggregation`, or make it synchronization='on_read'."
                    )
            new.append([self._distributed(column) for column in zip(*by_replica)])

        def store(new: list[list[jax.Array]]) -> None:
            for storage, values in zip(written, new):
                active_trace().write(storage, mark(values, Note.SAME))

        if written:
            self._compiled(store, new)

    def lengths_on_replicas(self, length: int) -> tuple[int, ...]:
        def combine(lengths: list[int]) -> list[tuple[int, ...]]:
            own = list(zip(self.replicas.local_devices, lengths))
            found = dict(
                pair for host in self.replicas.hosts.share("lengths", own) for pair in host
            )
            return [tuple(found[i] for i in range(self.replicas.size))] * len(lengths)

        return _own_thread().ask(Meeting("a count of all replicas' rows", length, combine))

    def _collective(self, primitive: jex.Primitive, *operands: Any, **params: Any) -> Any:
        thread, replicas = _own_thread(), self.replicas
        if primitive.name == "axis_index":
            index = np.unravel_index(
                thread.replica, [replicas.mesh.shape[a] for a in replicas.axes]
            )
            return jnp.int32(index[replicas.axes.index(params["axis_name"])])
        (x,) = map(jnp.asarray, operands)
        description = f"`{primitive.name}` of {arrays.describe(x.shape, x.dtype)}"

        def combine(values: list[jax.Array]) -> list[jax.Array]:
            replicas.hosts.announce(description)
            program = _collective_program(replicas, primitive, tuple(params.items()))
            return [_unplaced(y[0]) for y in replicas.local_shards(program(replicas.stack(values)))]

        return thread.ask(Meeting(description, x, combine))


@cached_per_mesh
def _collective_program(
    replicas: ReplicaMesh, primitive: jex.Primitive, params: tuple[tuple[str, Any], ...]
) -> Callable[[jax.Array], jax.Array]:
    def on_device(x: jax.Array) -> jax.Array:
        return primitive.bind(x[0], **dict(params))[None]

    spec = replicas.split.spec
    options: Any = {"mesh": replicas.mesh, "in_specs": spec, "out_specs": spec, "check_vma": False}
    return jax.jit(jax.shard_map(on_device, **options))
