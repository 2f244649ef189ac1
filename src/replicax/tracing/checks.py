"""Proves that mirrored Variables stay equal and that no collective can hang.

A dataflow analysis gives each value a set of bits: one for each replica axis along which it may
differ, and two more that find gradients which are summed twice.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NoReturn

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
_BACKWARD = 1 << 28  # Only in `control`: the equation is inside part of a backward pass.
_REPEATED = 1 << 27  # Only in `control`: it is forward work, which a backward pass repeats.
_SAME_RESULT = {"psum", "pmax", "pmin", "all_gather", "psum_invariant", "all_gather_invariant"}
_UNPREDICTABLE = {"rng_uniform", "pure_callback"}  # Each replica makes its own call.


def check_step(
    trace: Trace, per_replica: Sequence[bool], replicas: ReplicaMesh, uneven: bool
) -> None:
    """Raises for a step that could let copies drift apart or hang. `per_replica` is by argument."""
    checker = _Checker(replicas, uneven)
    outputs = checker.run(trace.jaxpr, [checker.any_axis * flag for flag in per_replica], 0)
    for storage, all_bits in trace.split_outputs(outputs)[1].items():
        for layout, bits in zip(storage.layouts, all_bits):
            if layout.is_mirrored and bits & checker.any_axis:
                checker.refuse_write(storage.name, "")
    for message in checker.warnings:
        warn(message)


def divergent_control_flow(
    trace: Trace, per_replica: Sequence[bool], replicas: ReplicaMesh
) -> set[int]:
    """The `id` of each `cond` and `while` of a checked step whose choice may differ by replica."""
    checker = _Checker(replicas, uneven=False)
    checker.run(trace.jaxpr, [checker.any_axis * flag for flag in per_replica], 0)
    return checker.divergent


def _pass_of(eqn: jex.JaxprEqn) -> int:
    return _BACKWARD * jax_compat.is_backward(eqn) | _REPEATED * jaxprs.repeats_forward_pass(eqn)


class _Checker(jaxprs.Dataflow[int]):
    def __init__(self, replicas: ReplicaMesh, uneven: bool) -> None:
        self._axes = replicas.axes
        sizes = replicas.mesh.shape
        self._bit = {axis: 1 << i for i, axis in enumerate(self._axes) if sizes[axis] > 1}
        self.any_axis = sum(self._bit.values())
        self._uneven = uneven
        self.warnings: dict[str, None] = {}
        self.divergent: set[int] = set()

    def join(self, facts: Sequence[int]) -> int:
        return functools.reduce(operator.or_, facts, 0)

    def deciding(self, fact: int) -> int:
        return fact & self.any_axis

    def enter(self, opened: jaxprs.Opened[int], control: int) -> list[int]:
        results = super().enter(opened, control | _pass_of(opened.eqn))
        choice = opened.selector
        if opened.is_condition(0):
            choice = self.run(opened.bodies[0], opened.fixed[0] + results, control)
        if self.deciding(self.join(choice)):
            self.divergent.add(id(opened.eqn))
        return results

    def transfer(self, eqn: jex.JaxprEqn, operands: list[int], control: int) -> list[int]:
        name = eqn.primitive.name
        if eqn.primitive is storage_input_p:
            return [self.any_axis * (not x.is_mirrored) for x in eqn.params["storage"].layouts]
        if (note := note_of(eqn)) is not None:
            return self._note(eqn, note, operands, control)
        if name == "optimization_barrier":
            return operands
        bits = self.join(operands)
        for body in jaxprs.nested_jaxprs(eqn):  # Any of its inputs may come from any operand.
            jaxpr = jax_compat.open_jaxpr(body)[0]
            closed = jex.ClosedJaxpr(jaxpr, [0] * len(jaxpr.constvars))  # Some come with no values.
            inside = control | _pass_of(eqn)
            bits |= self.join(self.run(closed, [bits] * len(jaxpr.invars), inside))
        axes = self.join([self._bit.get(axis, 0) for axis in jaxprs.named_axes(eqn)])
        if jaxprs.is_collective(eqn, self._axes):
            bits = self._collective(eqn, bits, axes, control)
        elif jax_compat.has_side_effects(eqn) or name in _UNPREDICTABLE:
            bits |= self.any_axis
        else:
            bits |= axes
        return [bits] * len(eqn.outvars)

    def _collective(self, eqn: jex.JaxprEqn, bits: int, axes: int, control: int) -> int:
        name, operand = eqn.primitive.name, jaxprs.type_of(eqn.invars[0])
        if control & axes:
            raise ValueError(
                f"A collective (`{name}`, {jax_compat.source_line(eqn)}) is under a condition or "
                "loop bound that may differ between replicas, so some would wait for ever. Move "
                "it out of the `cond` or loop, or `all_reduce` the condition first."
            )
        is_sum = name in ("psum", "reduce_scatter")
        if is_sum and operand.dtype == jnp.bfloat16 and ops.narrow_sums_abort():
            raise ValueError(
                f"XLA aborts on a bfloat16 `{name}` ({jax_compat.source_line(eqn)}) on CPU when "
                "the mesh has other axes. Use `ctx.all_reduce`, or cast to float32 first."
            )
        if name not in _SAME_RESULT or eqn.params.get("axis_index_groups") is not None:
            return bits | axes
        if name == "psum":
            # The gradient of an all-reduced loss starts by summing a 1 from each replica.
            is_constant_scalar = not bits & self.any_axis and not operand.shape
            if (
                is_constant_scalar
                and (control | _pass_of(eqn)) & (_BACKWARD | _REPEATED) == _BACKWARD
            ):
                bits |= _OVERCOUNTED
            elif bits & axes and operand.dtype != jnp.int32:
                bits |= _SUMMED
        return bits & ~axes

    def _note(self, eqn: jex.JaxprEqn, note: Note, operands: list[int], control: int) -> list[int]:
        differs = (self.join(operands) | control) & self.any_axis
        if note is Note.SAME:
            return [bits & ~self.any_axis for bits in operands]
        if note is Note.MIRRORED_WRITE and differs:
            self.refuse_write(eqn.params["detail"], f" ({jax_compat.source_line(eqn)})")
        if note is Note.MUST_BE_SAME and differs:
            raise ValueError(eqn.params["detail"])
        if note is Note.GRADIENT:
            self._check_gradients(eqn, operands, control)
        return operands

    def _check_gradients(self, eqn: jex.JaxprEqn, operands: list[int], control: int) -> None:
        if control & self.any_axis:
            raise ValueError(
                f"`apply_gradients` ({jax_compat.source_line(eqn)}) is under a condition or loop "
                "bound that may differ between replicas, so some would wait for ever. Call it on "
                "every replica, or `all_reduce` the condition first."
            )
        if self.join(operands) & _OVERCOUNTED:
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
