"""Decides which tables may be updated only in the rows that have a gradient, and updates them so.

The update is traced for whole tables, and that one jaxpr is both judged and run. A table is lazy
only if it passes two tests, each a list of what is known to be right:

- `_RowTracker`: the rows that have a gradient get just what the dense update would give them.
- `_keeps_running_statistics`: its state is like Adam's. Skipping the other rows then only pauses
  their decay, and holds back no update that was put off until a later step.

Any other table gets a dense gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.enums import ReduceOp
from replicax.jaxprs.sharding_rules import ShardedDim, ShardingRule, sharding_rule

_ROWS = ShardedDim(0)
_COPIES = ("convert_element_type", "copy", "stop_gradient")
_REARRANGEMENTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
# The operations through which a known number is followed, as NumPy has them.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{n: getattr(np, n) for n in ("abs", "add", "conj", "imag", "real", "sign", "sqrt", "square")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "gt": np.greater, "lt": np.less},
}


class LazyUpdate:
    """An update in which the `tables`, their gradients and their state are only some rows.

    Args:
        update: From the gradients and then all `held` arrays to the new held arrays.
        gradients: The type of each whole gradient, or None. The first held arrays go with them.
        held: The types of the parameters, of the state and of the Optimizer's bookkeeping.
        owners: For each parameter and array of state, the parameter whose shape it has, if any.
        candidates: The parameters whose gradient is sparse.
    """

    def __init__(
        self,
        update: Callable[..., Sequence[Any]],
        gradients: Sequence[Any],
        held: Sequence[Any],
        owners: Sequence[int | None],
        candidates: Collection[int],
    ) -> None:
        traced = jax.make_jaxpr(update)(*gradients, *held)
        inline = functools.partial(jaxprs.evaluate, traced, rule=_inlining)
        self._jaxpr = jax.make_jaxpr(inline)(list(traced.in_avals))
        jaxpr, consts = jax_compat.open_jaxpr(self._jaxpr)
        inputs = iter(jaxpr.invars)
        gradient_vars = [None if g is None else next(inputs) for g in gradients]
        slots = [_HeldArray(*each) for each in zip(inputs, jaxpr.outvars, owners)]
        arguments = {v for v, x in zip(jaxpr.constvars, consts) if isinstance(x, jax.core.Tracer)}
        rules = {}
        for table in candidates:
            gradient, own = gradient_vars[table], [s for s in slots if s.owner == table]
            assert gradient is not None
            tracker = _RowTracker(gradient, own)
            if tracker.is_row_by_row(jaxpr) and _keeps_running_statistics(
                jaxpr, gradient, slots, table, tracker.cuts, arguments
            ):
                rules[table] = tracker.rules
        types = [*gradients, *held]
        is_rows = [i in rules for i in (*range(len(gradients)), *owners)]
        if rules and _depends_on_length(update, traced, types, is_rows):
            rules = {}
        self.tables = frozenset(rules)
        self._rules = {var: rule for each in rules.values() for var, rule in each.items()}

    def __call__(self, *flat: Any) -> list[Any]:
        """Like `update`, for any number of rows. Spare rows have a gradient of zero."""
        return jaxprs.evaluate(self._jaxpr, [x for x in flat if x is not None], self._on_rows)

    def _on_rows(self, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not eqn.outvars or eqn.outvars[0] not in self._rules:
            return jaxprs.bind(eqn, operands)
        rule, leader, uniform = self._rules[eqn.outvars[0]]
        for i in uniform:
            shape = arrays.with_length(operands[i].shape, 0, len(operands[leader]))
            operands[i] = jnp.broadcast_to(operands[i][:1], shape)
        return [rule.apply(*operands)]


@dataclasses.dataclass(frozen=True)
class _HeldArray:
    """A parameter or an array of state, before and after the update."""

    old: jex.Var
    new: Any
    owner: int | None


def _inlining(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Opens calls, and turns a `cond` into both its branches and a choice between their results."""
    if (body := jaxprs.called_jaxpr(eqn)) is not None:
        return jaxprs.evaluate(body, operands, _inlining)
    is_cond = eqn.primitive.name == "cond" and eqn.params.get("branches_platforms") is None
    may_loop = is_cond and any(e.primitive.name == "while" for e in jaxprs.with_nested(eqn))
    if not is_cond or may_loop or jax_compat.has_side_effects(eqn):
        return jaxprs.bind(eqn, operands)
    index, *inputs = operands
    branches = [jaxprs.evaluate(branch, inputs, _inlining) for branch in eqn.params["branches"]]
    return [
        cases[0] if all(x is cases[0] for x in cases) else lax.select_n(index, *cases)
        for cases in zip(*branches)
    ]


def _vars(atoms: Sequence[Any]) -> list[jex.Var]:
    return [atom for atom in atoms if not isinstance(atom, jex.Literal)]


class _RowTracker:
    """Follows one table's rows, and finds how to run each operation on only some of them."""

    def __init__(self, gradient: jex.Var, slots: Sequence[_HeldArray]) -> None:
        self._slots, self._length = slots, jaxprs.shape_of(gradient)[0]
        # The values that have an entry for each row, and the dimension along which they do.
        self.cuts = dict.fromkeys([gradient, *(slot.old for slot in slots)], _ROWS)
        # By an operation's result: its rule, an operand with rows, and those to cut to that length.
        self.rules: dict[jex.Var, tuple[ShardingRule, int, list[int]]] = {}
        # The one number that a value has in every row with no gradient, where that is known.
        self._fills: dict[jex.Var, float] = {gradient: 0.0}
        self._uniform: set[jex.Var] = set()  # Other values that are the same all along axis 0.
        self._totals: set[jex.Var] = set()  # Reductions over the rows, and what is made of them.

    def is_row_by_row(self, jaxpr: jex.Jaxpr) -> bool:
        if self._length < 2 or not all(map(self._follow, jaxpr.eqns)):
            return False
        with_rows = [self.cuts[var] for var in _vars(jaxpr.outvars) if var in self.cuts]
        own = [self.cuts.get(var) for var in _vars([slot.new for slot in self._slots])]
        return with_rows == own == [_ROWS] * len(self._slots)

    def _follow(self, eqn: jex.JaxprEqn) -> bool:
        cuts = [None if isinstance(x, jex.Literal) else self.cuts.get(x) for x in eqn.invars]
        fill = self._fill_of(eqn, cuts)
        if fill is not None:
            self._fills[eqn.outvars[0]] = fill
        has_total = not self._totals.isdisjoint(_vars(eqn.invars))
        if has_total and any(cuts) and eqn.primitive.name in ("add", "sub"):
            return False  # It hands one row's gradient on to all the others.
        if not any(cuts):
            self._totals.update(eqn.outvars if has_total else ())
            self._uniform.update(eqn.outvars if self._stays_uniform(eqn) else ())
            return True
        if not eqn.outvars or (found := sharding_rule(eqn, cuts)) is None:
            return False
        leader, rule = found
        uniform = [i for i, cut in enumerate(cuts) if cut != rule.operands[i]]
        for i in uniform:
            if cuts[i] or rule.operands[i] != _ROWS or cuts[leader] != _ROWS:
                return False
            if not self._is_uniform(eqn.invars[i]):  # It tells the rows apart by their position.
                return False
        self.rules[eqn.outvars[0]] = rule, leader, uniform
        if isinstance(rule.result, ShardedDim):
            self.cuts[eqn.outvars[0]] = rule.result
            return True
        # A reduction over rows may leave out only rows that add nothing to it.
        self._fills.pop(eqn.outvars[0], None)
        self._totals.add(eqn.outvars[0])
        is_boolean = jaxprs.type_of(eqn.outvars[0]).dtype == bool
        return fill is not None and (rule.result is ReduceOp.SUM or is_boolean)

    def _is_uniform(self, atom: Any) -> bool:
        shape = jaxprs.shape_of(atom)
        return shape[:1] in ((), (1,)) or (isinstance(atom, jex.Var) and atom in self._uniform)

    def _stays_uniform(self, eqn: jex.JaxprEqn) -> bool:
        if eqn.primitive.name == "broadcast_in_dim":
            return 0 not in eqn.params["broadcast_dimensions"] or self._is_uniform(eqn.invars[0])
        return eqn.primitive.name in jaxprs.ELEMENTWISE and all(map(self._is_uniform, eqn.invars))

    def _known(self, atom: Any) -> float | None:
        if not isinstance(atom, jex.Literal):
            return self._fills.get(atom)
        value = np.asarray(atom.val)
        return None if value.shape or np.iscomplexobj(value) else float(value)

    def _fill_of(self, eqn: jex.JaxprEqn, cuts: Sequence[ShardedDim | None]) -> float | None:
        name, fills = eqn.primitive.name, list(map(self._known, eqn.invars))
        if name == "select_n":
            return fills[1] if len(set(fills[1:])) == 1 else None
        known = [fill for fill in fills if fill is not None]
        if not known or len(known) < len(fills):
            # A factor that all rows share leaves a zero as it is.
            is_shared = all(fill is not None or not cut for fill, cut in zip(fills, cuts))
            factors = {"mul": fills, "div": fills[:1]}.get(name, [])
            return 0.0 if is_shared and 0 in factors else None
        if name == "dot_general":
            return 0.0 if known[0] * known[1] == 0 else None
        if name in _ON_NUMBERS:
            with np.errstate(all="ignore"):
                return float(_ON_NUMBERS[name](*known))
        if name == "not" and jaxprs.type_of(eqn.invars[0]).dtype == bool:
            return 1 - known[0]
        if name in _REARRANGEMENTS or name in _COPIES:
            is_exact = known[0] in (0, 1) or arrays.is_inexact(jaxprs.type_of(eqn.outvars[0]).dtype)
            return known[0] if is_exact else None
        if name == "integer_pow" and eqn.params["y"] > 0:
            return 0.0 if known[0] == 0 else None
        neutral = {"reduce_sum": 0.0, "reduce_or": 0.0, "reduce_and": 1.0}.get(name)
        return neutral if known[0] == neutral else None


def _keeps_running_statistics(
    jaxpr: jex.Jaxpr,
    gradient: jex.Var,
    slots: Sequence[_HeldArray],
    table: int,
    with_rows: Collection[jex.Var],
    arguments: Collection[jex.Var],
) -> bool:
    """Whether all the state that comes of the table's gradient is like Adam's moments.

    Such state has the table's shape. Each step mixes the gradient into it in the same way, whatever
    the step's number, and this step's update uses the new value and never the old one. It is made
    of gradients, and not of finished updates.
    """
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    from_gradient = _descendants(jaxpr, [gradient])
    versions = {slot.old: _versions(slot, makers, from_gradient) for slot in slots}
    changing = [slot for slot in slots if versions[slot.old][-1] is not slot.old]
    others = [slot for slot in changing if slot.owner is None]
    summaries = [var for var in _vars([slot.new for slot in others]) if var in from_gradient]
    if any(arrays.is_inexact(jaxprs.type_of(var).dtype) for var in summaries):
        return False
    # Counters and the step's own values can tell one step from another.
    clocks = _descendants(jaxpr, [*arguments, *(slot.old for slot in others)])
    new_table, outputs = slots[table].new, set(_vars(jaxpr.outvars))
    for slot in changing:
        if slot.owner != table or slot is slots[table]:
            continue
        *wrappers, fresh = versions[slot.old]
        if fresh not in from_gradient or new_table not in _descendants(jaxpr, [fresh]):
            return False
        if _holds_updates(jaxpr, gradient, fresh, new_table, with_rows):
            return False
        stale = _descendants(jaxpr, [slot.old], unless={*wrappers, fresh})
        if stale & outputs:
            return False
        for var in stale - {slot.old} | {fresh}:
            operands = _vars(makers[var].invars) if var in makers else []
            is_gated = any(x in clocks and x not in with_rows for x in operands)
            if is_gated and any(x in stale for x in operands):
                return False
    return True


def _holds_updates(
    jaxpr: jex.Jaxpr,
    gradient: jex.Var,
    state: jex.Var,
    table: jex.Var,
    with_rows: Collection[jex.Var],
) -> bool:
    """Whether the learning rate comes before the state, as in `chain(sgd, ema)`, and not after it.

    The rate is a factor that all rows share, and Optax gives it a minus sign.
    """
    negative: set[jex.Var] = set()
    factors: dict[jex.Var, bool] = {}  # By a scaled value: whether its factor is negative.
    for eqn in jaxpr.eqns:
        name, shared = eqn.primitive.name, [x for x in eqn.invars if not _is_in(x, with_rows)]
        if name in ("div", "mul", "neg", *_COPIES, *_REARRANGEMENTS):
            signs = sum(_is_in(x, negative) or _is_below_zero(x) for x in shared) + (name == "neg")
            if len(shared) == len(eqn.invars):
                negative.update(eqn.outvars if signs % 2 else ())
            elif name == "neg" or (name == "mul" and shared):
                factors[eqn.outvars[0]] = bool(signs % 2)

    def between(start: jex.Var, end: jex.Var) -> list[bool]:
        way = (_descendants(jaxpr, [start]) - {start}) & _ancestors(jaxpr, end)
        return [factors[var] for var in way if var in factors]

    before, after = between(gradient, state), between(state, table)
    return not after or (any(before) and not any(after))


def _is_in(atom: Any, found: Collection[jex.Var]) -> bool:
    return isinstance(atom, jex.Var) and atom in found


def _is_below_zero(atom: Any) -> bool:
    return isinstance(atom, jex.Literal) and bool(np.all(np.real(atom.val) < 0))


def _ancestors(jaxpr: jex.Jaxpr, result: jex.Var) -> set[jex.Var]:
    """The result and all that it is computed from."""
    found = {result}
    for eqn in reversed(jaxpr.eqns):
        if not found.isdisjoint(eqn.outvars):
            found.update(_vars(eqn.invars))
    return found


def _descendants(
    jaxpr: jex.Jaxpr, sources: Collection[jex.Var], unless: Collection[jex.Var] = ()
) -> set[jex.Var]:
    """The sources and all that is computed from them, by a way that avoids `unless`."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if not found.isdisjoint(_vars(eqn.invars)):
            found.update(var for var in eqn.outvars if var not in unless)
    return found


def _versions(
    slot: _HeldArray, makers: dict[jex.Var, jex.JaxprEqn], from_gradient: Collection[jex.Var]
) -> list[Any]:
    """The slot's new value, and then what it is a cast of, or replaces for a bad gradient."""
    chain = [slot.new]
    while isinstance(chain[-1], jex.Var) and (eqn := makers.get(chain[-1])) is not None:
        first, *cases = eqn.invars
        if eqn.primitive.name in _COPIES:
            chain.append(first)
            continue
        rest = [case for case in cases if case is not slot.old]
        may_skip = eqn.primitive.name == "select_n" and len(rest) == 1
        if not (may_skip and isinstance(first, jex.Var) and first in from_gradient):
            break
        chain.append(rest[0])
    return chain


def _depends_on_length(
    update: Callable[..., Any], traced: jex.ClosedJaxpr, types: list[Any], is_rows: Sequence[bool]
) -> bool:
    """Whether the update is another for longer tables, as it is with a mean over the rows."""
    longer = list(types)
    for i in np.flatnonzero(is_rows):
        shape = types[i].shape
        longer[i] = jax.ShapeDtypeStruct(arrays.with_length(shape, 0, shape[0] + 1), types[i].dtype)
    try:
        return _outline(jax.make_jaxpr(update)(*longer)) != _outline(traced)
    except (TypeError, ValueError):
        return True


def _outline(jaxpr: jex.ClosedJaxpr) -> list[Any]:
    """The operations and their constants."""
    return [
        (eqn.primitive, [str(x.val) for x in eqn.invars if isinstance(x, jex.Literal)])
        for eqn in jaxprs.all_equations(jaxpr)
    ]
