"""Turns the refs that hold Variables into plain values, threaded through control flow."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.jaxprs.markers import Note, mark, note_of
from replicax.tracing.outer_derivatives import Contents, Recorder, Replay, with_rule
from replicax.variables.storage import VariableStorage


@dataclasses.dataclass(eq=False)
class _Box:
    """Stands in for a ref while its jaxpr is replayed."""

    storage: VariableStorage
    value: Any
    number: int  # Of this array or buffer in the storage.


def without_refs(
    jaxpr: jex.ClosedJaxpr, args: Sequence[Any], recorder: Recorder | None = None
) -> list[Any]:
    """Replays `jaxpr`, so that the enclosing trace sees no ref of any Variable."""
    return _Discharge(recorder).run(jaxpr, args)


def _written_boxes(opened: jaxprs.Opened[Any]) -> list[_Box]:
    written: list[_Box] = []

    def visit(eqn: jex.JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "swap" and isinstance(operands[0], _Box):
            written.append(operands[0])
        elif any(isinstance(x, _Box) for x in operands):
            inner = jaxprs.open_equation(eqn, operands)
            written.extend(_written_boxes(inner) if inner else ())
        return [None] * len(eqn.outvars)

    for i, body in enumerate(opened.bodies):
        jaxprs.interpret(body, opened.inputs(i), visit, lambda _: None)
    return list(dict.fromkeys(written))


def _only_reads(eqn: jex.JaxprEqn, operands: list[Any]) -> bool:
    opened = jaxprs.open_equation(eqn, operands)
    return opened is not None and not _written_boxes(opened)


def _fill(boxes: Sequence[_Box], values: Sequence[Any]) -> None:
    for box, value in zip(boxes, values):
        box.value = value


class _Discharge:
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._rules: dict[jex.JaxprEqn, Replay] = {}
        self._versions: collections.Counter[VariableStorage] = collections.Counter()
        self._recomputing = False
        # For each read: the versions that forward passes saw, until a backward pass repeats it.
        self._awaiting: dict[Any, list[int]] = collections.defaultdict(list)
        self._repeated: dict[Any, int] = {}

    def run(self, jaxpr: jax_compat.AnyJaxpr, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, args, self._rule)

    def _rule(self, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if note_of(eqn) is Note.REF:
            return [_Box(eqn.params["detail"], value, i) for i, value in enumerate(operands)]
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
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            if self._recorder and jaxprs.is_custom_call(eqn) and _only_reads(eqn, operands):
                return self._custom_call(eqn, body, operands, self._recorder)
            return self._inline(eqn, body, operands)
        if name == "shard_map" or (opened := jaxprs.open_equation(eqn, operands)) is None:
            raise RuntimeError(
                f"{box.storage.name} is used inside `{name}` ({jax_compat.source_line(eqn)}), "
                "which cannot hold state. Read `variable.value` before it, and write after it."
            )
        return self._control_flow(opened)

    def _swap(self, box: _Box, value: Any) -> Any:
        if self._recomputing:
            raise RuntimeError(
                f"{box.storage.name} is written inside a `jax.checkpoint` that is differentiated, "
                "and the backward pass would write it again. Write outside the checkpointed "
                "function. For a metric, return the values and call `update_state` after it. For a "
                "random key, call `next()` outside it and pass the key in."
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
                "into the checkpointed function, or write after the gradient is taken. For a "
                "metric, return the values and call `update_state` after it. For a random key, "
                "call `next()` outside it and pass the key in."
            )

    def _inline(
        self, eqn: jex.JaxprEqn, body: jax_compat.AnyJaxpr, operands: list[Any]
    ) -> list[Any]:
        guarded = [i for i in jaxprs.recomputed_operands(eqn) if not isinstance(operands[i], _Box)]
        held = [operands[i] for i in guarded]
        is_shared = held and any(map(jaxprs.is_collective, jaxprs.all_equations(body)))
        held = mark(held, Note.BARRIER) if is_shared else lax.optimization_barrier(held)
        for i, value in zip(guarded, held):
            operands[i] = value
        outer = self._recomputing
        self._recomputing = outer or jaxprs.is_recomputation(eqn)
        results = self.run(body, operands)
        self._recomputing = outer
        return jaxprs.guard_inlined(eqn, results)

    def _custom_call(
        self, eqn: jex.JaxprEqn, body: jax_compat.AnyJaxpr, operands: list[Any], recorder: Recorder
    ) -> list[Any]:
        """Rebuilds it to take the contents of the refs, and keeps its rule."""
        boxes = {i: (x.storage, x.number) for i, x in enumerate(operands) if isinstance(x, _Box)}
        values = [x.value if isinstance(x, _Box) else x for x in operands]

        def run(*args: Any) -> list[Any]:
            held = {i: _Box(storage, args[i], n) for i, (storage, n) in boxes.items()}
            return self.run(body, [held.get(i, x) for i, x in enumerate(args)])

        def contents_of(args: list[Any]) -> Contents:
            contents: Contents = {}
            for i in sorted(boxes, key=lambda i: boxes[i][1]):
                contents.setdefault(boxes[i][0], []).append(args[i])
            return contents

        def record_once(rule: Callable[..., Any], args: list[Any]) -> Replay:
            # JAX remembers a rule's first trace, with the refs that it had then.
            if eqn not in self._rules:
                self._rules[eqn] = recorder(rule, args)
            return self._rules[eqn]

        pure = eqn.replace(params=eqn.params | {"call_jaxpr": jax.make_jaxpr(run)(*values)})
        return with_rule(pure, values, contents_of, record_once)

    def _control_flow(self, opened: jaxprs.Opened[Any]) -> list[Any]:
        """Rebuilds it so that it also carries the contents of the refs that it writes."""
        written, count = _written_boxes(opened), len(opened.passed)
        # The contents follow a loop's own carry, and all the results of a `cond`.
        start = count if opened.is_loop else len(opened.eqn.outvars)

        def run(i: int, args: list[Any]) -> list[Any]:
            before = args[count : count + len(written)]
            _fill(written, before)
            own = args[:count] + args[count + len(written) :]
            outputs = self.run(opened.bodies[i], opened.fixed[i] + own)
            after = [box.value for box in written]
            _fill(written, [None] * len(written))  # The body's tracers must not outlive it.
            if not opened.is_condition(i):
                return outputs[:start] + after + outputs[start:]
            where = jax_compat.source_line(opened.eqn)
            if getattr(outputs[0], "shape", ()):
                raise RuntimeError(
                    f"A Variable is used in a `lax.while_loop` under `jax.vmap` ({where}). Read "
                    "`variable.value` before the loop."
                )
            if any(old is not new for old, new in zip(before, after)):
                raise RuntimeError(
                    f"A Variable is written in the condition of a `lax.while_loop` ({where}). "
                    "Write it in the loop's body."
                )
            return outputs

        passed = opened.passed + [box.value for box in written]
        results = dataclasses.replace(opened, passed=passed).rebuild(run)
        _fill(written, results[start:])
        self._versions.update(box.storage for box in written)
        return results[:start] + results[start + len(written) :]
