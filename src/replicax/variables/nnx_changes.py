"""Finds changes to NNX objects that a compiled function would lose.

A step works on copies: of the NNX objects among its arguments, and of those that `Variable.value`
gives. A change to a copy counts only if the step returns it or assigns it to a Variable.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat, nnx_graph
from replicax.core.nnx_graph import GraphPath, NnxGraph
from replicax.variables.storage import VariableStorage

# NNX's transformations hand every array back, whether it was changed or not, through these.
_KEEP_VALUES = frozenset(
    """copy optimization_barrier pvary replicax_marker reshard sharding_constraint stop_gradient
    transpose""".split()  # noqa: SIM905
)


class Suspect(NamedTuple):
    """An array of an NNX object that is no longer the one handed out, though it may be equal."""

    old: jax.Array
    new: jax.Array
    message: str


@dataclasses.dataclass
class _Copy:
    objects: list[Any]
    source: VariableStorage | None  # None for the step's arguments.
    known: dict[GraphPath, Any]  # The values that are safe elsewhere.

    def changes(self) -> Iterator[tuple[GraphPath, Any, Any]]:
        """The path, the NNX Variable and the value of all that is no longer as known."""
        graph = NnxGraph(self.objects)
        for path, holder, value in zip(graph.paths, graph.holders, graph.values):
            if path in self.known and _identities(value) != _identities(self.known[path]):
                yield path, holder, value


class NnxChanges:
    """The copies that one trace has handed out."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._root = jax_compat.current_trace()

    def watch(self, tree: Any, source: VariableStorage | None = None) -> None:
        """Notes what the NNX objects in `tree` hold now."""
        if nnx_graph.loaded_nnx() is None:
            return
        is_inner = jax_compat.current_trace() is not self._root
        if is_inner and jax.config.jax_check_tracer_leaks:  # type: ignore[attr-defined]
            return  # To hold them past the end of their transformation would be a leak.
        nodes = jax.tree.leaves(tree, lambda x: nnx_graph.is_nnx_object(x) or _is_opaque(x))
        if objects := list(filter(nnx_graph.is_nnx_object, nodes)):
            graph = NnxGraph(objects)
            self._copies.append(_Copy(objects, source, dict(zip(graph.paths, graph.values))))

    def keep(self, tree: Any, target: VariableStorage | None = None) -> None:
        """Notes that `tree` is assigned to `target`, or with none, is the function's result."""
        changes = [(copy, *change) for copy in self._copies for change in copy.changes()]
        if not changes:
            return
        box = nnx_graph.loaded_nnx().Variable
        nodes = jax.tree.leaves(tree, lambda x: isinstance(x, box) or _is_opaque(x))
        nodes = [node for node in nodes if not _is_opaque(node)]
        boxes = [_identities(node) for node in nodes if isinstance(node, box)]
        # What no copy holds may be a changed value that was averaged over replicas on its way out.
        held = {i for copy in self._copies for i in _identities(NnxGraph(copy.objects).values)}
        derived = [node for node in nodes if not held.issuperset(_identities(node))]
        kinds = {_kind(node) for node in derived if isinstance(node, box)}
        assigned = {id(node) for node in nodes} if target else set()
        for copy, path, holder, value in changes:
            if isinstance(holder, box):
                is_same = _identities(value) in boxes or _kind(holder) in kinds
            else:
                is_same = _has(nodes, value)
            if is_same or id(value) in assigned or (target and copy.source is target and derived):
                copy.known[path] = value

    def suspects(self) -> list[Suspect]:
        """Call it at the end of the trace. It raises for what is plainly lost."""
        found = []
        for copy in self._copies:
            for path, _, value in _without_reseeding(list(copy.changes())):
                message = _message(copy, path)
                old, new = (
                    [jax_compat.value_in(self._root, x) for x in jax.tree.leaves(each)]
                    for each in (copy.known[path], value)
                )
                if len(old) != len(new) or any(x is None for x in old + new):
                    raise RuntimeError(message)
                found += [Suspect(a, b, message) for a, b in zip(old, new) if a is not b]
        self._copies.clear()
        return found


def require_unchanged(jaxpr: jex.ClosedJaxpr, messages: Sequence[str]) -> None:
    """The jaxpr's last outputs are the old and the new array of each suspect."""
    inputs = [frozenset([i]) for i in range(len(jaxpr.in_avals))]
    origins = _CopySources().run(jaxpr, inputs, frozenset())[-2 * len(messages) :]
    for old, new, message in zip(origins[::2], origins[1::2], messages):
        if old != new:
            raise RuntimeError(message)


class _CopySources(jaxprs.Dataflow[frozenset[Hashable]]):
    """For each value, the inputs and the results of operations of which it may be a copy."""

    def join(self, facts: Sequence[frozenset[Hashable]]) -> frozenset[Hashable]:
        return frozenset().union(*facts)

    def deciding(self, fact: frozenset[Hashable]) -> frozenset[Hashable]:
        return frozenset()

    def constant(self, value: Any) -> frozenset[Hashable]:
        return frozenset(["a constant"])

    def transfer(
        self, eqn: jex.JaxprEqn, operands: list[frozenset[Hashable]], control: frozenset[Hashable]
    ) -> Sequence[frozenset[Hashable]]:
        if eqn.primitive.name in _KEEP_VALUES:
            return operands
        return [frozenset([var]) for var in eqn.outvars]


def _is_opaque(node: object) -> bool:
    """To flatten one of our Variables would read it."""
    return hasattr(type(node), "_storage")


def _identities(value: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(value)))


def _has(nodes: Sequence[Any], value: Any) -> bool:
    return any(node is value for node in nodes)


def _kind(box: Any) -> Hashable:
    return type(box), *(np.shape(x) for x in jax.tree.leaves(box) if isinstance(x, jax.Array))


def _without_reseeding(changes: list[tuple[GraphPath, Any, Any]]) -> list[Any]:
    """A stream that `nnx.reseed` starts afresh in each step has no state to lose."""
    nnx = nnx_graph.loaded_nnx()
    reseeded = {box.tag for _, box, _ in changes if isinstance(box, nnx.RngKey)}
    return [c for c in changes if not (isinstance(c[1], nnx.RngState) and c[1].tag in reseeded)]


def _message(copy: _Copy, path: GraphPath) -> str:
    first, *inside = path
    what = ".".join(map(str, [type(copy.objects[int(first)]).__name__, *inside]))
    if copy.source is None:
        where = "among its arguments"
        fix = "Use `strategy.jit`, which updates NNX objects in place, or return the object"
    else:
        where = f"from the value of {copy.source.name}"
        fix = "Write it back with `variable.assign(changed)`, or pass it to a `strategy.jit` step"
    return (
        f"The step changes {what}, an NNX object {where}. That is a copy, so the change would be "
        f"lost. {fix}. To drop the change on purpose, work on `nnx.clone` of it."
    )
