"""Records a Python function, with its use of Variables, as a pure jaxpr."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.context import entered_for_tracing
from replicax.core.references import holds_tracer
from replicax.core.shape_assignment import TracedAssignment
from replicax.core.values import Mirrored, PerReplica
from replicax.jaxprs.markers import Note, note_of
from replicax.tracing.discharge import without_refs
from replicax.tracing.outer_derivatives import Contents, Replay
from replicax.tracing.vectorizing import Vectorizer, splits_a_vector
from replicax.variables import pack_sharing
from replicax.variables.lost_changes import require_nothing_lost
from replicax.variables.owner import VariableOwner
from replicax.variables.pack_sharing import Holder, PackUse
from replicax.variables.storage import VariableStorage
from replicax.variables.trace_state import NeedsRefs, TraceState, storage_input_p


@dataclasses.dataclass(frozen=True)
class Results:
    """The pytree that a function returned, with its arrays taken out."""

    tree: Any
    static_leaves: dict[int, Any]
    wrappers: tuple[Any, ...]  # For each array: its ReplicaSpec, a Mirrored's devices, or None.

    @classmethod
    def of(cls, result: Any, keeps_weak_types: bool = False) -> tuple["Results", list[Any]]:
        leaves, tree = jax.tree.flatten(result, lambda node: isinstance(node, Mirrored))
        static, wrappers, found = {}, [], []
        for index, leaf in enumerate(leaves):
            wrapper: Any = None
            if isinstance(leaf, PerReplica):
                wrapper, leaf = leaf._spec, leaf._array
            elif isinstance(leaf, Mirrored):
                wrapper, leaf = leaf._devices, leaf._array
            elif not isinstance(leaf, arrays.ARRAY_TYPES + arrays.NUMBER_TYPES):
                static[index] = leaf
                continue
            wrappers.append(wrapper)
            found.append(jnp.asarray(leaf) if keeps_weak_types else arrays.strongly_typed(leaf))
        _require_no_tracer(tree, static)
        return cls(tree, static, tuple(wrappers)), found

    def build(self, values: Sequence[Any]) -> Any:
        if not self.static_leaves:
            return self.tree.unflatten(values)
        remaining, static = iter(values), self.static_leaves
        return self.tree.unflatten(
            static[i] if i in static else next(remaining) for i in range(self.tree.num_leaves)
        )


def _require_no_tracer(tree: Any, static_leaves: dict[int, Any]) -> None:
    """All that is no array is returned as it is, by every call."""
    for part in (*static_leaves.values(), tree):
        if holds_tracer(part, ends_at=(VariableOwner, VariableStorage)):
            what = "pytree with a static field" if part is tree else type(part).__name__
            raise TypeError(
                f"The step returns a {what} that holds a traced array, which has no value outside "
                "the step. Return a dict or a NamedTuple, or make the array a leaf of a pytree, as "
                "`jax.tree_util.register_dataclass` does."
            )


@dataclasses.dataclass(frozen=True)
class Trace:
    """A jaxpr from the array arguments to the results, and then each written storage's arrays."""

    jaxpr: jex.ClosedJaxpr
    results: Results
    storages: tuple[VariableStorage, ...]
    written: tuple[VariableStorage, ...]
    is_global: bool = False  # It sees whole batches, and XLA adds its collectives.
    assignment: TracedAssignment | None = None  # On an uneven batch, this is the last argument.
    summed: tuple[int, ...] = ()  # The results whose sums over replicas are the last outputs.

    def split_outputs(
        self, outputs: Sequence[Any]
    ) -> tuple[list[Any], dict[VariableStorage, list[Any]]]:
        """The results, and what belongs to each written storage."""
        remaining = iter(outputs)
        results = [next(remaining) for _ in self.results.wrappers]
        return results, {
            storage: [next(remaining) for _ in storage.layouts] for storage in self.written
        }

    def replay(
        self, state: Mapping[VariableStorage, Sequence[Any]], args: Sequence[Any]
    ) -> tuple[list[Any], dict[VariableStorage, list[Any]]]:
        """Runs the jaxpr on these arrays. The sums of any `summed` results follow the results."""
        return self._replay(state, args, jaxprs.bind)

    def replay_on_buffers(
        self, state: Mapping[Holder, Sequence[Any]], args: Sequence[Any], platform: str = ""
    ) -> tuple[list[Any], dict[Holder, list[Any]]]:
        """Like `replay`, but from and to the buffers of the storages and of their shared packs.

        On the `platform` "cpu", a bucket's members share kernels even if they are in no pack.
        """
        packs = [x.pack if isinstance(x, PackUse) else x.packing for x in state]
        if pack := next(filter(None, packs), None):
            platform = pack.replicas.platform
        elif platform != "cpu" or not self._writes_and_splits:
            return self.replay(state, args)  # type: ignore[arg-type, return-value]
        vectorizer = Vectorizer(platform)
        arrays = pack_sharing.unpacked(state, vectorizer.unpack)
        results, final = self._replay(arrays, args, vectorizer.rule)
        written = {
            holder: pack_sharing.packed(holder, old, final, vectorizer.pack)
            for holder, old in state.items()
            if pack_sharing.is_written(holder, final)
        }
        computed = {holder: list(map(vectorizer.computed, x)) for holder, x in written.items()}
        return list(map(vectorizer.computed, results)), computed

    def _replay(
        self,
        state: Mapping[VariableStorage, Sequence[Any]],
        args: Sequence[Any],
        bind: jaxprs.Rule[Any],
    ) -> tuple[list[Any], dict[VariableStorage, list[Any]]]:
        def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if eqn.primitive is storage_input_p:
                return state[eqn.params["storage"]]
            return bind(eqn, operands) if note_of(eqn) in (None, Note.BARRIER) else operands

        outputs = jaxprs.evaluate(self.jaxpr, args, rule)
        results, final = self.split_outputs(outputs)
        return results + outputs[len(outputs) - len(self.summed) :], final

    @property
    def _writes_and_splits(self) -> bool:
        """A step that only reads may be differentiated, and packing gives constants a tangent."""
        return bool(self.written) and any(map(splits_a_vector, self.jaxpr.eqns))

    @property
    def unshards(self) -> bool:
        """Whether it gathers with `rx.unshard`, which is meant to keep few layers whole at once."""
        if not any(layout.sharded_dims for storage in self.storages for layout in storage.layouts):
            return False
        return Note.UNSHARDED in map(note_of, jaxprs.all_equations(self.jaxpr))

    @property
    def is_reusable(self) -> bool:
        """False if the function closed over a value of an enclosing trace."""
        return not any(isinstance(const, jax.core.Tracer) for const in self.jaxpr.consts)


def _replay_rule(
    rule: Trace, is_step: bool, contents: Contents, operands: list[Any]
) -> list[Any] | None:
    if rule.written or not rule.is_reusable or not contents.keys() >= set(rule.storages):
        return None
    if not is_step:  # The refs of an `rx.function` hold buffers.
        contents = {storage: list(storage.to_arrays(x)) for storage, x in contents.items()}
    return rule.replay(contents, operands)[0]


def record(
    call: Callable[[Sequence[Any]], Any],
    avals: Sequence[Any],
    new_trace_state: Callable[[], TraceState],
    keeps_weak_types: bool = False,
    **context: Any,
) -> tuple[Trace, TraceState]:
    """Traces `call(arrays)` in a new TraceState, with these fields of the context set."""
    found = []
    only_in_refs: set[VariableStorage] | None = None

    def flat(*inputs: Any) -> list[Any]:
        trace_state = new_trace_state()
        trace_state.only_in_refs = only_in_refs
        with entered_for_tracing(trace_state=trace_state, **context), trace_state.exits:
            result = call(inputs)
            results, outputs = Results.of(result, keeps_weak_types)
            outputs += [x for storage in trace_state.written for x in trace_state.read(storage)]
            trace_state.nnx_changes.keep(result)
            count = len(outputs)
            found.append((trace_state, results, count, trace_state.nnx_changes.suspects(outputs)))
            return outputs

    def record_rule(fn: Callable[..., Any], operands: list[Any]) -> Replay:
        trace, state = record(fn, list(map(jax.typeof, operands)), new_trace_state, **context)
        return functools.partial(_replay_rule, trace, state.is_step)

    jaxpr = None
    while jaxpr is None:
        try:
            jaxpr = jax.make_jaxpr(functools.partial(flat))(*avals)
        except NeedsRefs as need:
            only_in_refs = {*(only_in_refs or ()), *need.args}
        except NotImplementedError as error:
            if not jax_compat.is_refusal_of_refs(error):
                raise
            if only_in_refs is not None:
                raise RuntimeError(
                    "JAX cannot carry a Variable that changes through a `lax.cond` under `vmap`, "
                    "or under a differentiated `scan` or `checkpoint`. Read it before the `cond` "
                    "and write it after, choosing the value with `jnp.where`."
                ) from error
            only_in_refs = set()
    ((trace_state, results, count, (changed_copies, loadable)),) = found
    if changed_copies:
        require_nothing_lost(jaxpr, changed_copies, loadable)
        whole = jaxpr
        jaxpr = jax.make_jaxpr(lambda *inputs: jaxprs.evaluate(whole, inputs)[:count])(*avals)
    if trace_state.has_refs:
        with_refs = jaxpr
        jaxpr = jax.make_jaxpr(lambda *inputs: without_refs(with_refs, inputs, record_rule))(*avals)
    return Trace(
        jaxpr, results, tuple(trace_state.storages), tuple(trace_state.written)
    ), trace_state
