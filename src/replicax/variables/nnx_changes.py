"""Finds changes to NNX objects that a compiled function would lose.

A step works on copies: of the NNX objects among its arguments, and of those that `Variable.value`
gives. A change to a copy counts only if the step returns it or assigns it to a Variable. What the
Python objects leave in doubt, `lost_changes.py` settles from the trace.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from replicax.core import jax_compat, nnx_graph
from replicax.core.nnx_graph import GraphPath, NnxGraph
from replicax.variables.lost_changes import ChangedCopy, Suspect
from replicax.variables.storage import VariableStorage


@dataclasses.dataclass
class _Copy:
    objects: list[Any]
    source: VariableStorage | None  # None for the step's arguments.
    known: dict[GraphPath, Any]  # The values that are safe elsewhere.
    # For a changed value, the new arrays of its kind that the step has returned or assigned.
    heirs: dict[GraphPath, list[jax.Array]] = dataclasses.field(default_factory=dict)

    def first_values(self, *, in_modules: bool) -> list[Any]:
        """The known values of its modules, or else of the NNX Variables that came with none."""
        return [value for path, value in self.known.items() if (len(path) > 1) == in_modules]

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
        kinds: dict[Hashable, list[Any]] = {}
        for node in (node for node in derived if isinstance(node, box)):
            kinds.setdefault(_kind(node), []).extend(self._in_root(node))
        assigned = {id(node) for node in nodes} if target else set()
        for copy, path, holder, value in changes:
            is_same = _identities(value) in boxes if isinstance(holder, box) else _has(nodes, value)
            heirs = kinds.get(_kind(holder), []) if isinstance(holder, box) else []
            # Inside a loop or a call, nothing shows at the top of the trace what came from what.
            is_same |= bool(heirs) and any(x is None for x in heirs + self._in_root(value))
            if is_same or id(value) in assigned or (target and copy.source is target and derived):
                copy.known[path] = value
            else:
                copy.heirs.setdefault(path, []).extend(heirs)

    def _in_root(self, value: Any) -> list[Any]:
        return [jax_compat.value_in(self._root, x) for x in jax.tree.leaves(value)]

    def suspects(self, outputs: list[Any]) -> tuple[list[ChangedCopy], list[int]]:
        """Call it at the end of the trace. It raises for what is plainly lost.

        It adds the arrays in doubt to `outputs`, and returns what `require_nothing_lost` takes.
        """
        places: dict[int, int] = {}

        def add(values: Iterable[Any]) -> list[int]:
            found = [x for x in values if x is not None]
            for x in found:
                if places.setdefault(id(x), len(outputs)) == len(outputs):
                    outputs.append(x)
            return [places[id(x)] for x in found]

        changed = []
        for copy in self._copies:
            suspects = []
            for path, holder, value in _without_reseeding(list(copy.changes())):
                message = _message(copy, path)
                old, new = self._in_root(copy.known[path]), self._in_root(value)
                if len(old) != len(new) or any(x is None for x in old + new):
                    raise RuntimeError(message)
                heirs = add(copy.heirs.get(path, ()))
                is_weight = isinstance(holder, nnx_graph.loaded_nnx().Param)
                pairs = (add(pair) for pair in zip(old, new) if pair[0] is not pair[1])
                suspects += [Suspect(a, b, heirs, is_weight, message) for a, b in pairs]
            if suspects:
                own = self._in_root(copy.first_values(in_modules=True))
                changed.append(ChangedCopy(suspects, add(own)))
        # A Variable's modules are safe in it, so a template may be loaded from those too.
        loadable = [
            list(copy.known.values()) if copy.source else copy.first_values(in_modules=False)
            for copy in self._copies
        ]
        self._copies.clear()
        return changed, add(self._in_root(loadable)) if changed else []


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
