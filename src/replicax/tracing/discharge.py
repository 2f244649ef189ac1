"""Turns the refs that hold Variables into plain values, threaded through control flow."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.jaxprs.markers import Note, note_of
from replicax.variables.storage import VariableStorage


@dataclasses.dataclass(eq=False)
class _Box:
    """Stands in for a ref while its jaxpr is replayed."""

    storage: VariableStorage
    value: Any


def without_refs(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """Replays `jaxpr`, so that the enclosing trace sees no ref of any Variable."""
    return _Discharge().run(jaxpr, args)


def _written_boxes(eqn: Any, operands: Sequence[Any]) -> list[_Box]:
    if eqn.primitive.name == "swap":
        return [box for box in operands[:1] if isinstance(box, _Box)]
    written: dict[_Box, None] = {}
    for body, args in jaxprs.bodies(eqn, operands) or ():
        jaxpr = jax_compat.open_jaxpr(body)[0]
        boxes = {var: arg for var, arg in zip(jaxpr.invars, args) if isinstance(arg, _Box)}
        for inner in jaxpr.eqns:
            found = [None if isinstance(x, jex.Literal) else boxes.get(x) for x in inner.invars]
            if any(found):
                written.update(dict.fromkeys(_written_boxes(inner, found)))
    return list(written)


def _contents(boxes: Sequence[_Box]) -> list[Any]:
    return [box.value for box in boxes]


def _fill(boxes: Sequence[_Box], values: Sequence[Any]) -> None:
    for box, value in zip(boxes, values):
        box.value = value


class _Discharge:
    def __init__(self) -> None:
        self._versions: collections.Counter[VariableStorage] = collections.Counter()
        self._recomputing = False
        # For each read: the versions that forward passes saw, until a backward pass repeats it.
        self._awaiting: dict[Any, list[int]] = collections.defaultdict(list)
        self._repeated: dict[Any, int] = {}

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, args, self._rule)

    def _rule(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if note_of(eqn) is Note.REF:
            return [_Box(eqn.params["detail"], value) for value in operands]
        if note_of(eqn) is Note.READ:
            self._check_read(eqn.params["detail"])
            return operands
        box = next((x for x in operands if isinstance(x, _Box)), None)
        if box is None:
            return jaxprs.bind(eqn, operands)
        name = eqn.primitive.name
        if name == "new_ref":
            return [box]
        if name == "get":
            return [box.value]
        if name == "swap":
            return [self._swap(box, operands[1])]
        if jaxprs.called_jaxpr(eqn) is not None:
            return self._call(eqn, operands)
        if name not in ("cond", "scan", "while"):
            raise RuntimeError(
                f"{box.storage.name} is used inside `{name}` ({jax_compat.source_line(eqn)}), "
                "which cannot hold state. Read `variable.value` before it, and write after it."
            )
        written = _written_boxes(eqn, operands)
        results, contents = getattr(self, f"_{name}")(eqn, operands, written)
        _fill(written, contents)
        self._versions.update(box.storage for box in written)
        return results

    def _swap(self, box: _Box, value: Any) -> Any:
        if self._recomputing:
            raise RuntimeError(
                f"{box.storage.name} is written inside a `jax.checkpoint` that is differentiated, "
                "and the backward pass would write it again. Write outside the checkpointed "
                "function; for a random key, call `next()` outside it and pass the key in."
            )
        old, box.value = box.value, value
        self._versions[box.storage] += 1
        return old

    def _check_read(self, read: tuple[VariableStorage, int]) -> None:
        storage = read[0]
        if not self._recomputing:
            self._awaiting[read].append(self._versions[storage])
            return
        if self._awaiting[read]:
            self._repeated[read] = self._awaiting[read].pop()
        if self._repeated.get(read, self._versions[storage]) != self._versions[storage]:
            raise RuntimeError(
                f"{storage.name} is read inside a `jax.checkpoint` and written before the backward "
                "pass reads it again, which would give a wrong gradient. Pass `variable.value` "
                "into the checkpointed function, or write after the gradient is taken; for a "
                "random key, call `next()` outside it and pass the key in."
            )

    def _call(self, eqn: Any, operands: list[Any]) -> list[Any]:
        guarded = [i for i in jaxprs.recomputed_operands(eqn) if not isinstance(operands[i], _Box)]
        is_shared = bool(guarded) and jaxprs.has_collectives(eqn)
        held = jaxprs.behind_barrier([operands[i] for i in guarded], before_collectives=is_shared)
        for i, value in zip(guarded, held):
            operands[i] = value
        outer = self._recomputing
        self._recomputing = outer or jaxprs.is_recomputation(eqn)
        results = self.run(jaxprs.called_jaxpr(eqn), operands)
        self._recomputing = outer
        return results

    def _cond(self, eqn: Any, operands: list[Any], written: list[_Box]) -> Any:
        before = _contents(written)

        def branch(jaxpr: Any) -> Any:
            _fill(written, before)
            return self.run(jaxpr, operands[1:]), _contents(written)

        return lax.switch(operands[0], [lambda j=j: branch(j) for j in eqn.params["branches"]])

    def _scan(self, eqn: Any, operands: list[Any], written: list[_Box]) -> Any:
        consts, first, xs = jaxprs.split_scan(eqn, operands)

        def body(state: Any, x: list[Any]) -> Any:
            carry, contents = state
            _fill(written, contents)
            outputs = self.run(eqn.params["jaxpr"], consts + carry + x)
            return (outputs[: len(carry)], _contents(written)), outputs[len(carry) :]

        (last, contents), ys = jaxprs.scan_like(eqn, body, (first, _contents(written)), xs)
        return last + ys, contents

    def _while(self, eqn: Any, operands: list[Any], written: list[_Box]) -> Any:
        for_cond, for_body, first = jaxprs.split_while(eqn, operands)

        def keeps_going(state: Any) -> Any:
            _fill(written, state[1])
            (result,) = self.run(eqn.params["cond_jaxpr"], for_cond + state[0])
            if any(box.value is not value for box, value in zip(written, state[1])):
                raise RuntimeError(
                    "A Variable is written in the condition of a `lax.while_loop` "
                    f"({jax_compat.source_line(eqn)}). Write it in the loop's body."
                )
            return result

        def body(state: Any) -> Any:
            _fill(written, state[1])
            return self.run(eqn.params["body_jaxpr"], for_body + state[0]), _contents(written)

        if eqn.params["cond_jaxpr"].out_avals[0].shape:
            raise RuntimeError(
                "A Variable is used in a `lax.while_loop` under `jax.vmap` "
                f"({jax_compat.source_line(eqn)}). Read `variable.value` before the loop."
            )
        return lax.while_loop(keeps_going, body, (first, _contents(written)))
