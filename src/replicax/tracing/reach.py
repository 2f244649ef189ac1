"""Finds the Variables that a function can reach, and notices when it would reach others.

A program holds the storages that its function used when it was traced. The function may since
have been given another Variable, through a name, an attribute or a container. So the objects that
it refers to are searched once, and the few references that lead to Variables are followed again at
each call.
"""

import collections
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from replicax.core.mesh import ReplicaMesh
from replicax.core.references import Reference, is_atom, is_ours, references
from replicax.variables.owner import VariableOwner
from replicax.variables.storage import VariableStorage
from replicax.variables.variable import Variable, is_stateful

_MOST_REFERENCES = 50_000  # A search takes about 0.1 s at most. The nearest objects come first.
_SMALLEST_BATCH = 8  # Of items that are fetched from a container with one call.
_DEAD_ENDS = (VariableOwner, VariableStorage, ReplicaMesh)
_GONE = (LookupError, AttributeError, TypeError, ValueError, RuntimeError)


class _Search:
    """A breadth-first search. Objects are numbered as they are found, the roots first."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.objects = list(roots)
        self.edges: list[tuple[int, Reference, int]] = []
        self.found_by: dict[int, int] = {}  # The edge that first led to each object.
        # Our own objects, and the containers inside them, never swap their Variables.
        self.is_fixed = [False] + [True] * (len(roots) - 1)
        self.is_complete = True
        numbers, budget = {id(root): i for i, root in enumerate(roots)}, _MOST_REFERENCES
        for number, holder in enumerate(self.objects):
            for reference in self._references(number):
                if (budget := budget - 1) < 0:
                    self.is_complete = False
                    return
                try:
                    value = reference.follow(holder, reference.key)
                except _GONE:
                    continue
                if is_atom(value) or issubclass(type(value), _DEAD_ENDS):
                    continue
                if id(value) not in numbers:
                    numbers[id(value)] = len(self.objects)
                    self.found_by[len(self.objects)] = len(self.edges)
                    self.objects.append(value)
                    is_plain = type(value) in (list, tuple, dict)
                    self.is_fixed.append(self.is_fixed[number] and is_plain)
                self.edges.append((number, reference, numbers[id(value)]))

    def _references(self, number: int) -> Iterable[Reference]:
        holder = self.objects[number]
        if issubclass(type(holder), Variable):
            return ()
        if is_ours(type(holder).__module__):
            self.is_fixed[number] = True
            if "__wrapped__" in getattr(holder, "__dict__", ()):
                return [Reference(getattr, "__wrapped__")]
            if not is_stateful(holder) and not self._is_inside_ours(number):
                return ()  # Such as a dataset, which may be large and holds no Variable.
        return references(holder)

    def _is_inside_ours(self, number: int) -> bool:
        if number not in self.found_by:
            return False
        parent = self.edges[self.found_by[number]][0]
        return self.is_fixed[parent] or is_stateful(self.objects[parent])

    def edges_to(self, targets: Iterable[int]) -> list[int]:
        """The numbers of the edges on any route to one of these objects, in order."""
        into = collections.defaultdict(list)
        for index, (_, _, end) in enumerate(self.edges):
            into[end].append(index)
        waiting, found = list(targets), []
        while waiting:
            for index in into.pop(waiting.pop(), ()):
                found.append(index)
                waiting.append(self.edges[index][0])
        return sorted(found)


def _batches(search: _Search, edges: Iterable[int], holders: set[int]) -> dict[int, list[int]]:
    """For each plain container with many of these edges to the ends of routes, those edges."""
    found = collections.defaultdict(list)
    for index in edges:
        start, reference, end = search.edges[index]
        is_item = reference.follow in (list.__getitem__, tuple.__getitem__, dict.get)
        is_plain = start > 1 and type(search.objects[start]) in (list, tuple, dict)
        if is_item and is_plain and end not in holders:
            found[start].append(index)
    return {holder: batch for holder, batch in found.items() if len(batch) >= _SMALLEST_BATCH}


class Reach:
    """The routes from a function and its static arguments to Variables.

    It keeps none of the objects on them alive. Two are equal if the same routes lead to the same
    Variables.
    """

    def __init__(self, fn: Any, static: tuple[Any, ...]) -> None:
        self._variables_made = VariableStorage.variables_made
        self._static = static
        search = _Search([fn, static])
        objects, edges = search.objects, search.edges
        storages = {
            number: vars(value)["_own_storage"]
            for number, value in enumerate(objects)
            if issubclass(type(value), Variable) and "_own_storage" in vars(value)
        }
        self._storages, self._is_complete = set(storages.values()), search.is_complete
        useful = search.edges_to(storages)
        order = {0: 0, 1: 1}
        self._routes = [
            (order.setdefault(start, len(order)), reference, order.setdefault(end, len(order)))
            for start, reference, end in map(edges.__getitem__, useful)
        ], [storages[number] for number in order if number in storages]  # fmt: skip
        self._plan_checks(search, [i for i in useful if not search.is_fixed[edges[i][0]]])

    def _plan_checks(self, search: _Search, watched: Sequence[int]) -> None:
        """Works out what `is_unchanged` does. It follows these edges, and those that lead there."""
        edges, needed = search.edges, set[int]()
        for index in watched:
            step: int | None = index
            while step is not None and step not in needed:
                needed.add(step)
                step = search.found_by.get(edges[step][0])
        holders, places = {edges[index][0] for index in needed}, {0: 0, 1: 1}
        batches = _batches(search, sorted(needed), holders)
        needed.difference_update(*batches.values())
        self._steps: list[tuple[int, Any, Any]] = []
        self._ends: list[tuple[int, int]] = []
        self._twins: list[tuple[int, int]] = []
        for place, index in enumerate(sorted(needed), start=2):
            start, reference, end = edges[index]
            self._steps.append((places[start], *reference))
            if end not in holders:
                self._ends.append((place, id(search.objects[end])))
            elif end in places:
                self._twins.append((place, places[end]))
            else:
                places[end] = place
        self._batches = [
            (
                places[holder],
                operator.itemgetter(*(edges[index][1].key for index in batch)),
                [id(search.objects[edges[index][2]]) for index in batch],
            )
            for holder, batch in batches.items()
        ]
        self._lengths = [
            (place, len(search.objects[number]))
            for number, place in places.items()
            if type(search.objects[number]) in (list, dict, collections.OrderedDict)
        ]

    def is_unchanged(self, fn: Any) -> bool:
        """A quick check. If it fails, a new search tells whether anything has really changed."""
        if self._variables_made != VariableStorage.variables_made:
            return False
        if not self._steps:
            return True
        values = [fn, self._static]
        try:
            for place, follow, key in self._steps:
                values.append(follow(values[place], key))
            for place, length in self._lengths:
                if len(values[place]) != length:
                    return False
            for place, fetch, identities in self._batches:
                if list(map(id, fetch(values[place]))) != identities:
                    return False
        except _GONE:
            return False
        for place, identity in self._ends:
            if id(values[place]) != identity:
                return False
        return not self._twins or all(values[a] is values[b] for a, b in self._twins)

    def explains(self, storages: Iterable[VariableStorage]) -> bool:
        """False if the function has ways to its Variables that the search does not see."""
        return self._is_complete and self._storages.issuperset(storages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reach) and self._routes == other._routes

    __hash__ = None  # type: ignore[assignment]
