"""Finds the layers of a step: what `rx.unshard` gathers before the step uses any of it."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.markers import Note, note_of

# A step often does these to each array as it gathers it. They are not yet the layer's work.
_PREPARATIONS = ("convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim")


def unshards(eqn: jex.JaxprEqn) -> bool:
    return Note.UNSHARDED in map(note_of, jaxprs.with_nested(eqn))


def _variables(atoms: Iterable[Any]) -> set[jex.Var]:
    return {atom for atom in atoms if isinstance(atom, jex.Var)}


class Layers:
    """A jaxpr with its calls inlined, and its layers. Equations go by their numbers."""

    def __init__(self, closed: AnyJaxpr) -> None:
        types = [var.aval for var in jax_compat.open_jaxpr(closed)[0].invars]
        flat = jax.make_jaxpr(lambda *args: jaxprs.evaluate(closed, args, _inlining))(*types)
        # A gather that nothing uses must not be kept alive.
        self.jaxpr, self.consts = jax_compat.open_jaxpr(jax_compat.without_dead_code(flat, 0)[0])
        self.eqns = self.jaxpr.eqns
        self._producers = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.gathers: list[list[int]] = []  # For each layer.
        self.starts: list[int] = []  # Each layer's first use.
        self.work: set[int] = set()  # All that depends on the use of a layer.
        wholes, activations = set[jex.Var](), set[jex.Var]()
        for i, eqn in enumerate(self.eqns):
            used = _variables(eqn.invars)
            if note_of(eqn) is Note.UNSHARDED:
                if len(self.starts) == len(self.gathers):
                    self.gathers.append([])
                self.gathers[-1] += self._gathers_behind(i)
                wholes.update(eqn.outvars)
            elif used & wholes and eqn.primitive.name in _PREPARATIONS:
                wholes.update(eqn.outvars)
            elif used & wholes or used & activations or unshards(eqn):
                if used & wholes and len(self.starts) < len(self.gathers):
                    self.starts.append(i)
                activations.update(eqn.outvars)
                self.work.add(i)

    def _gathers_behind(self, number: int | None) -> list[int]:
        """Those of one array, in order: one for each mesh axis that shards it."""
        found: list[int] = []
        while number is not None and note_of(eqn := self.eqns[number]) is not Note.SHARD_TAKEN:
            if eqn.primitive.name == "all_gather" and eqn.params["tiled"]:
                found.insert(0, number)
            number = next(map(self._producers.get, _variables(eqn.invars[:1])), None)
        return found

    def ancestors(self, numbers: Iterable[int], start: int = 0) -> set[int]:
        """These equations, and all from `start` on that they depend on."""
        found, new = set[int](), set(numbers)
        while new:
            found |= new
            used = _variables(atom for i in new for atom in self.eqns[i].invars)
            new = {i for var in used if (i := self._producers.get(var, -1)) >= start} - found
        return found

    def inputs_of(self, numbers: Iterable[int]) -> list[bool]:
        """For each input of the jaxpr, whether these equations depend on it."""
        used = _variables(atom for i in self.ancestors(numbers) for atom in self.eqns[i].invars)
        return [var in used for var in self.jaxpr.invars]

    def can_move(self, numbers: set[int]) -> bool:
        has_effects = any(jax_compat.has_side_effects(self.eqns[i]) for i in numbers)
        return not has_effects and not numbers & self.work

    def evaluate(self, numbers: Sequence[int], args: Sequence[Any], rule: Any) -> list[Any]:
        """Replays the equations in this order, by `rule(number, equation, operands)`."""
        jaxpr, remaining = self.jaxpr.replace(eqns=[self.eqns[i] for i in numbers]), iter(numbers)
        return jaxprs.evaluate(
            jex.ClosedJaxpr(jaxpr, self.consts), args, lambda *step: rule(next(remaining), *step)
        )


def _inlining(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    is_call = jaxprs.is_plain_call(eqn) or eqn.primitive.name == "remat2"
    if not is_call or not unshards(eqn) or (body := jaxprs.called_jaxpr(eqn)) is None:
        return jaxprs.bind(eqn, operands)
    inner = Layers(body)
    # Behind a checkpoint's barrier, the shards would wait for the layer's own gradient.
    is_shard = inner.inputs_of(i for layer in inner.gathers for i in layer)
    guarded = [i for i in jaxprs.recomputed_operands(eqn) if not is_shard[i]]
    for i, x in zip(guarded, lax.optimization_barrier([operands[i] for i in guarded])):
        operands[i] = x
    return jaxprs.evaluate(jex.ClosedJaxpr(inner.jaxpr, inner.consts), operands)
