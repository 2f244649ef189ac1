"""Joins the replicas' rows into whole batches, and keeps activations sharded along those rows.

Left alone, XLA often shards activations like the weights, and a step then needs many times the
memory. The row axis of each value is found by tracing the step at a second row count: an axis
whose length differs between the two jaxprs holds rows. A split sequence axis is found alike.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex
from jax.sharding import NamedSharding, PartitionSpec

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.jax_compat import AnyJaxpr, open_jaxpr
from replicax.core.values import ReplicaSpec

# For some values of a jaxpr, the mesh axes over which some of their dimensions are to be sharded.
Constraints: TypeAlias = dict[jex.Var, dict[int, tuple[str, ...]]]

# Where XLA chooses between the sharding of the weights and that of the rows.
_MIXING_OPERATIONS = {"dot_general", "ragged_dot_general", "conv_general_dilated", "gather"}


def joined_shape(spec: ReplicaSpec, axis: int, name: str) -> arrays.Shape:
    """The shape of all replicas' rows together. `axis` holds the rows."""
    if len(spec.padded_shape) <= axis:
        raise ValueError(
            f"The argument {name} has a scalar on each replica, so it has no rows to join. Give "
            "each an axis with `x[None]`, or combine them first with `strategy.reduce`."
        )
    filled = [shape for shape in spec.shapes if shape[axis]] or spec.shapes[:1]
    if len({arrays.with_length(shape, axis, 0) for shape in filled}) > 1:
        raise ValueError(
            f"The argument {name} is {spec} on the replicas, but `strategy.jit` joins their rows "
            "into one array. Pad the other axes to one length, or use `strategy.run`."
        )
    return arrays.with_length(filled[0], axis, sum(shape[axis] for shape in spec.shapes))


def join(stacked: jax.Array, spec: ReplicaSpec, axis: int, shape: arrays.Shape) -> jax.Array:
    """A PerReplica's array as one batch of `shape`, with no padding."""
    if spec.is_even:
        return jnp.moveaxis(stacked, 0, axis).reshape(shape)
    # XLA fills the first devices, where our rows are dealt evenly, so some rows have to move.
    whole = lax.with_sharding_constraint(stacked, spec.replicas.replicated)
    parts, first = [], 0
    for rows, run in itertools.groupby(each[axis] for each in spec.shapes):
        count = len(list(run))
        part = arrays.crop_to(
            whole[first : first + count], (count, *arrays.with_length(shape, axis, rows))
        )
        parts.append(
            jnp.moveaxis(part, 0, axis).reshape(arrays.with_length(shape, axis, count * rows))
        )
        first += count
    return jnp.concatenate(parts, axis)


def constrained(x: jax.Array, axes: dict[int, tuple[str, ...]]) -> jax.Array:
    """`x`, sharded over these axes of the present mesh. XLA chooses for its other dimensions."""
    mesh = jax.sharding.get_abstract_mesh()
    if not jax_compat.SHARDS_UNEVENLY:
        sizes = {i: math.prod(mesh.shape[name] for name in names) for i, names in axes.items()}
        axes = {i: names for i, names in axes.items() if x.shape[i] % sizes[i] == 0}
    if not x.size or not any(axes.values()):
        return x
    spec = PartitionSpec(*(axes.get(i) or PartitionSpec.UNCONSTRAINED for i in range(x.ndim)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def differing_axis(one: Any, other: Any) -> int | None:
    """The first axis on which two types differ."""
    first, second = (getattr(aval, "shape", ()) for aval in (one, other))
    lengths = zip(first, second) if len(first) == len(second) else ()
    return next((axis for axis, (a, b) in enumerate(lengths) if a != b), None)


def find_constraints(
    traced: AnyJaxpr, probes: Sequence[tuple[AnyJaxpr, tuple[str, ...]]]
) -> Constraints:
    """Each probe is the step for batches of another length on one axis, and that axis's names."""
    found: Constraints = collections.defaultdict(dict)
    for probe, names in probes:
        for var, axis in _differences(traced, probe):
            held = found[var].get(axis, ())
            found[var][axis] = held + tuple(name for name in names if name not in held)
    return dict(found)


def _differences(traced: AnyJaxpr, probe: AnyJaxpr) -> Iterator[tuple[jex.Var, int]]:
    ours, theirs = (
        [eqn for eqn in open_jaxpr(each)[0].eqns if _holds_mixing(eqn)] for each in (traced, probe)
    )
    eqns = open_jaxpr(traced)[0].eqns
    by_user = {id(eqn.invars[0]) for eqn in eqns if eqn.primitive.name == "sharding_constraint"}
    # Constraints never change a result, so where the traces part, the rest just goes without.
    for eqn, other in itertools.takewhile(_are_alike, zip(ours, theirs)):
        if eqn.primitive.name not in _MIXING_OPERATIONS:
            for bodies in zip(jaxprs.nested_jaxprs(eqn), jaxprs.nested_jaxprs(other)):
                yield from _differences(*bodies)
            continue
        var = eqn.outvars[0]
        axis = differing_axis(var.aval, other.outvars[0].aval)
        if axis is not None and id(var) not in by_user:
            yield var, axis


def _are_alike(pair: tuple[jex.JaxprEqn, jex.JaxprEqn]) -> bool:
    return pair[0].primitive is pair[1].primitive


def _holds_mixing(eqn: jex.JaxprEqn) -> bool:
    if eqn.primitive.name == "shard_map" or jaxprs.open_equation(eqn, eqn.invars) is None:
        return eqn.primitive.name in _MIXING_OPERATIONS
    return any(inner.primitive.name in _MIXING_OPERATIONS for inner in jaxprs.with_nested(eqn))


def with_constraints(traced: jex.ClosedJaxpr, constraints: Constraints) -> jex.ClosedJaxpr:
    def run(body: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(body, args, rule)

    def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        inner = itertools.islice(jaxprs.with_nested(eqn), 1, None)
        if any(var in constraints for each in inner for var in each.outvars):
            return jaxprs.rebuild(eqn, operands, run)
        pairs = zip(jaxprs.bind(eqn, operands), eqn.outvars)
        return [constrained(x, constraints[var]) if var in constraints else x for x, var in pairs]

    return jax.make_jaxpr(lambda *args: run(traced, args))(*traced.in_avals)
