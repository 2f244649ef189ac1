"""Proves that mirrored Variables stay equal and that no collective can hang.

One forward pass gives each value a set of bits: one for each replica axis along which it may
differ, and two that follow gradients.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.core import jax_compat
from replicax.core.context import warn
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, note_of
from replicax.tracing.trace import Trace
from replicax.variables.trace_state import storage_input_p

_SUMMED = 1 << 30  # Comes from an all-reduced sum, and from nothing that differs by replica.
_OVERCOUNTED = 1 << 29  # Comes from differentiating an all-reduced scalar.
_SAME_RESULT = {"psum", "pmax", "pmin", "all_gather", "psum_invariant", "all_gather_invariant"}
_UNPREDICTABLE = {"rng_uniform", "pure_callback"}  # Each replica makes its own call.


def check_step(
    trace: Trace, per_replica: Sequence[bool], replicas: ReplicaMesh, uneven: bool
) -> None:
    """Raises for a step that could let copies drift apart or hang. `per_replica` is by argument."""
    checker = _Checker(replicas, uneven)
    outputs = checker.walk(trace.jaxpr, [checker.any_axis * flag for flag in per_replica], 0, False)
    for storage, all_bits in trace.split_outputs(outputs)[1].items():
        for layout, bits in zip(storage.layouts, all_bits):
            if layout.is_mirrored and bits & checker.any_axis:
                checker.refuse_write(storage.name, "")
    for message in checker.warnings:
        warn(message)


def _union(all_bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, all_bits, 0)


class _Checker:
    def __init__(self, replicas: ReplicaMesh, uneven: bool) -> None:
        self._axes = replicas.axes
        sizes = replicas.mesh.shape
        self._bit = {axis: 1 << i for i, axis in enumerate(self._axes) if sizes[axis] > 1}
        self.any_axis = _union(self._bit.values())
        self._uneven = uneven
        self.warnings: dict[str, None] = {}

    def walk(self, closed: Any, inputs: Sequence[int], control: int, backward: bool) -> list[int]:
        """The outputs' bits. `control` has the axes along which it differs whether this runs."""
        jaxpr = jax_compat.open_jaxpr(closed)[0]
        env = dict(zip(jaxpr.invars, inputs))

        def read(atom: Any) -> int:
            return 0 if isinstance(atom, jex.Literal) else env.get(atom, 0)

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            env.update(zip(eqn.outvars, self._equation(eqn, operands, control, backward)))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, operands: list[int], control: int, backward: bool) -> list[int]:
        name = eqn.primitive.name
        if eqn.primitive is storage_input_p:
            return [self.any_axis * (not x.is_mirrored) for x in eqn.params["storage"].layouts]
        if (note := note_of(eqn)) is not None:
            return self._note(eqn, note, operands, control)
        if name == "optimization_barrier":
            return operands
        bits = _union(operands)
        inner = list(jex.jaxprs_in_params(eqn.params))
        backward = backward or (bool(inner) and jax_compat.is_backward(eqn))
        if name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(eqn, operands, control, backward)
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.walk(body, operands, control, backward)
        for body in inner:
            bits |= _union(self.walk(body, [bits] * len(body.invars), control, backward))
        axes = _union(self._bit.get(axis, 0) for axis in jaxprs.named_axes(eqn))
        if jaxprs.is_collective(eqn, self._axes):
            bits = self._collective(eqn, bits, axes, control, backward)
        elif jax_compat.has_side_effects(eqn) or name in _UNPREDICTABLE:
            bits |= self.any_axis
        else:
            bits |= axes
        return [bits] * len(eqn.outvars)

    def _collective(self, eqn: Any, bits: int, axes: int, control: int, backward: bool) -> int:
        name = eqn.primitive.name
        if control & axes:
            raise ValueError(
                f"A collective (`{name}`, {jax_compat.source_line(eqn)}) is under a condition or "
                "loop bound that may differ between replicas, so some would wait for ever. Move "
                "it out of the `cond` or loop, or `all_reduce` the condition first."
            )
        is_sum = name in ("psum", "reduce_scatter")
        if is_sum and eqn.invars[0].aval.dtype == jnp.bfloat16 and ops.narrow_sums_abort():
            raise ValueError(
                f"XLA aborts on a bfloat16 `{name}` ({jax_compat.source_line(eqn)}) on CPU when "
                "the mesh has other axes. Use `ctx.all_reduce`, or cast to float32 first."
            )
        if name not in _SAME_RESULT or eqn.params["axis_index_groups"] is not None:
            return bits | axes
        if name == "psum":
            is_constant_scalar = not bits & self.any_axis and not eqn.invars[0].aval.shape
            if is_constant_scalar and (backward or jax_compat.is_backward(eqn)):
                bits |= _OVERCOUNTED
            elif bits & axes and eqn.invars[0].aval.dtype != jnp.int32:
                bits |= _SUMMED
        return bits & ~axes

    def _cond(self, eqn: Any, operands: list[int], control: int, backward: bool) -> list[int]:
        choice = operands[0] & self.any_axis
        branches = [
            self.walk(branch, operands[1:], control | choice, backward)
            for branch in eqn.params["branches"]
        ]
        return [_union(bits) | choice for bits in zip(*branches)]

    def _scan(self, eqn: Any, operands: list[int], control: int, backward: bool) -> list[int]:
        consts, carry, xs = jaxprs.split_scan(eqn, operands)
        while True:
            outputs = self.walk(eqn.params["jaxpr"], consts + carry + xs, control, backward)
            widened = list(map(operator.or_, carry, outputs))
            if widened == carry:
                return carry + outputs[len(carry) :]
            carry = widened

    def _while(self, eqn: Any, operands: list[int], control: int, backward: bool) -> list[int]:
        for_cond, for_body, carry = jaxprs.split_while(eqn, operands)
        bound = 0
        while True:
            (bits,) = self.walk(
                eqn.params["cond_jaxpr"], for_cond + carry, control | bound, backward
            )
            found = bits & self.any_axis
            outputs = self.walk(
                eqn.params["body_jaxpr"], for_body + carry, control | found, backward
            )
            widened = [old | new | found for old, new in zip(carry, outputs)]
            if (widened, found) == (carry, bound):
                return carry
            carry, bound = widened, found

    def _note(self, eqn: Any, note: Note, operands: list[int], control: int) -> list[int]:
        differs = (_union(operands) | control) & self.any_axis
        if note is Note.SAME:
            return [bits & ~self.any_axis for bits in operands]
        if note is Note.MIRRORED_WRITE and differs:
            self.refuse_write(eqn.params["detail"], f" ({jax_compat.source_line(eqn)})")
        if note is Note.MUST_BE_SAME and differs:
            raise ValueError(eqn.params["detail"])
        if note is Note.GRADIENT:
            self._check_gradients(eqn, operands, control)
        return operands

    def _check_gradients(self, eqn: Any, operands: list[int], control: int) -> None:
        if control:
            raise ValueError(
                f"`apply_gradients` ({jax_compat.source_line(eqn)}) is under a condition or loop "
                "bound that may differ between replicas, so some would wait for ever. Call it on "
                "every replica, or `all_reduce` the condition first."
            )
        if _union(operands) & _OVERCOUNTED:
            cause = "are those of an all-reduced loss. Differentiate this replica's own loss"
        elif operands and all(bits & _SUMMED and not bits & self.any_axis for bits in operands):
            cause = "are all-reduced already. Pass this replica's own gradients"
        else:
            return
        self.warnings[
            "`apply_gradients` sums over replicas, so the update will be too large by the number "
            f"of replicas: these gradients {cause}, as from `rx.compute_average_loss`."
        ] = None

    def refuse_write(self, name: str, where: str) -> NoReturn:
        rows = " On this uneven batch, so does anything made from `len(x)`." if self._uneven else ""
        raise ValueError(
            f"{name} is mirrored, but the value written to it{where}, or whether it is written, "
            f"may differ between replicas.{rows} Combine it first with `ctx.all_reduce` (for "
            "batch statistics, `ctx.moments`), give the Variable an `aggregation`, or make it "
            "synchronization='on_read'."
        )
