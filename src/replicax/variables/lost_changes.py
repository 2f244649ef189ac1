"""Judges from a trace whether the changes that `nnx_changes.py` has found in it are lost.

A change is harmless in three cases:

- The new array is only a copy or a cast of the old one.
- The step returns or assigns something that is computed from it, such as its mean over replicas.
- The object is a template: the step loads values that are kept elsewhere into it, and uses them.
"""

import collections
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import core as jex

from replicax import jaxprs

# NNX's transformations hand every array back, whether it was changed or not, through these.
_KEEP_VALUES = frozenset(
    """convert_element_type copy optimization_barrier pvary replicax_marker reshard
    sharding_constraint stop_gradient transpose""".split()  # noqa: SIM905
)
# The inputs, by number, and the results of operations, of which a value may be a copy.
_Origins: TypeAlias = frozenset[Hashable]
_CONSTANT = "a constant"


class Suspect(NamedTuple):
    """An array of an NNX object that is no longer the one handed out, though it may be equal.

    Arrays are given by their places among the jaxpr's outputs.
    """

    old: int
    new: int
    heirs: Sequence[int]  # Arrays of its kind that the step returns or assigns.
    is_weight: bool
    message: str


class ChangedCopy(NamedTuple):
    """The suspects among the step's arguments, or in one value of a Variable."""

    suspects: Sequence[Suspect]
    in_modules: Sequence[int]  # What its modules held at first.


def require_nothing_lost(
    jaxpr: jex.ClosedJaxpr, copies: Sequence[ChangedCopy], loadable: Sequence[int]
) -> None:
    """`loadable` are the arrays that came from a Variable, or as a `State` among the arguments."""
    sources = _CopySources()
    inputs = [frozenset([i]) for i in range(len(jaxpr.in_avals))]
    origins = sources.run(jaxpr, inputs, frozenset())
    changes = [[s for s in copy.suspects if origins[s.old] != origins[s.new]] for copy in copies]
    if not any(changes):
        return
    ancestry = _Ancestry()
    for origin, shape in [*enumerate(x.shape for x in jaxpr.in_avals), *sources.stored.items()]:
        ancestry.label([origin], shape)
    for n, (copy, changed) in enumerate(zip(copies, changes)):
        for i in [*copy.in_modules, *(suspect.old for suspect in changed)]:
            ancestry.label(origins[i] - {_CONSTANT}, f"copy {n}")
        for suspect in changed:
            ancestry.label(origins[suspect.new], suspect.new)
    made_from = ancestry.run(jaxpr, [ancestry.labels[i] for i in range(len(inputs))], 0)
    kept_elsewhere = set(sources.stored).union(*(origins[i] for i in loadable))

    def is_inherited(suspect: Suspect) -> bool:
        return any(ancestry.has(made_from[heir], suspect.new) for heir in suspect.heirs)

    def is_loaded(suspect: Suspect, copy: int) -> bool:
        bits = made_from[suspect.new]
        if suspect.is_weight:  # It may be cast, gathered or perturbed on its way in.
            has_source = ancestry.has(bits, jaxpr.out_avals[suspect.new].shape)
        else:
            has_source = origins[suspect.new] <= kept_elsewhere
        return has_source and not ancestry.has(bits, f"copy {copy}")

    for n, changed in enumerate(changes):
        loaded = {suspect.new for suspect in changed if is_loaded(suspect, n)}
        # To load an object and not use it makes sense only if the caller is to see the change.
        is_used = any(origins[i] & sources.used for i in loaded)
        for suspect in changed:
            if not (is_used and suspect.new in loaded) and not is_inherited(suspect):
                raise RuntimeError(suspect.message)


class _CopySources(jaxprs.Dataflow[_Origins]):
    """Finds each value's origins."""

    def __init__(self) -> None:
        self.used: set[Hashable] = set()  # The origins that something is computed from.
        self.stored: dict[Hashable, tuple[int, ...]] = {}  # Variables' arrays, and whole shapes.

    def join(self, facts: Sequence[_Origins]) -> _Origins:
        return frozenset().union(*facts)

    def deciding(self, fact: _Origins) -> _Origins:
        return frozenset()

    def constant(self, value: Any) -> _Origins:
        return frozenset([_CONSTANT])

    def transfer(
        self, eqn: jex.JaxprEqn, operands: list[_Origins], control: _Origins
    ) -> Sequence[_Origins]:
        if eqn.primitive.name in _KEEP_VALUES:
            return operands
        if storage := eqn.params.get("storage"):
            self.stored.update(zip(eqn.outvars, (layout.shape for layout in storage.layouts)))
        self.used.update(*operands)
        return [frozenset([var]) for var in eqn.outvars]


class _Ancestry(jaxprs.Dataflow[int]):
    """Gives each value a bit for each label on the origins that it is computed from."""

    def __init__(self) -> None:
        self.labels: dict[Hashable, int] = collections.defaultdict(int)
        self._bits: dict[Hashable, int] = {}

    def label(self, origins: Iterable[Hashable], label: Hashable) -> None:
        for origin in origins:
            self.labels[origin] |= self._bits.setdefault(label, 1 << len(self._bits))

    def has(self, bits: int, label: Hashable) -> bool:
        return bool(bits & self._bits.get(label, 0))

    def join(self, facts: Sequence[int]) -> int:
        return functools.reduce(operator.or_, facts, 0)

    def constant(self, value: Any) -> int:
        return self.labels[_CONSTANT]

    def transfer(self, eqn: jex.JaxprEqn, operands: list[int], control: int) -> Sequence[int]:
        if eqn.primitive.name in _KEEP_VALUES:
            return operands
        bits = self.join(operands)
        return [bits | self.labels.get(var, 0) for var in eqn.outvars]
