"""Sums a gradient by gathering what it is made of, where that is far smaller than the gradient.

A dense layer's gradient is a product over the batch's rows, and an embedding's is a scatter of
rows. Given all replicas' rows, a replica can compute the sum itself, as one device would.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs import Splice, shape_of, type_of
from replicax.jaxprs.markers import Note, note_of
from replicax.tracing.flat_products import product_over_rows
from replicax.variables import shard_ops
from replicax.variables.layout import DimShardings

# The gathered rows must be this many times smaller than the gradient, to pay for their copies.
_LEAST_SAVING = 2
# For each replica to multiply more rows than this takes longer than a slow link's all-reduce.
_MOST_REPEATED_ROWS = 512


@dataclasses.dataclass(frozen=True)
class _GradientSource:
    """The equation that computes a gradient, and those that then transpose or widen it."""

    eqn: jex.JaxprEqn
    finishing: tuple[jex.JaxprEqn, ...]
    starts_from_zeros: bool
    call: jex.JaxprEqn | None = None  # The outermost call that it lies in.


class _GradientSources:
    """Follows the values of one jaxpr back to where they are computed."""

    def __init__(self, closed: AnyJaxpr) -> None:
        self._producers = jaxprs.producers(closed)
        self._inside: dict[int, _GradientSources] = {}

    def of(self, atom: Any, finishing: tuple[jex.JaxprEqn, ...] = ()) -> _GradientSource | None:
        if not isinstance(atom, jex.Var) or atom not in self._producers:
            return None
        eqn, place = self._producers[atom]
        if note_of(eqn) is Note.GRADIENT:
            return self.of(eqn.invars[place], finishing)
        if eqn.primitive.name == "transpose" or _widens(eqn):
            return self.of(eqn.invars[0], (eqn, *finishing))
        if not jaxprs.is_plain_call(eqn) or jax_compat.has_side_effects(eqn):
            return _GradientSource(
                eqn, finishing, bool(eqn.invars) and self._is_zeros(eqn.invars[0])
            )
        body = jax_compat.open_jaxpr(jaxprs.called_jaxpr(eqn))[0]  # type: ignore[arg-type]
        if id(eqn) not in self._inside:
            self._inside[id(eqn)] = _GradientSources(body)
        found = self._inside[id(eqn)].of(body.outvars[place], finishing)
        return found and dataclasses.replace(found, call=eqn)

    def _is_zeros(self, atom: Any) -> bool:
        if isinstance(atom, jex.Literal):
            return not shape_of(atom) and bool(atom.val == 0)
        eqn, _ = self._producers.get(atom, (None, 0))
        is_fill = eqn is not None and eqn.primitive.name == "broadcast_in_dim"
        return is_fill and self._is_zeros(eqn.invars[0])  # type: ignore[union-attr]


def _widens(eqn: jex.JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    old, new = (type_of(x).dtype for x in (eqn.invars[0], eqn.outvars[0]))
    return all(jnp.issubdtype(x, jnp.floating) for x in (old, new)) and old.itemsize < new.itemsize


def with_factored_sums(closed: jex.ClosedJaxpr, replicas: ReplicaMesh) -> jex.ClosedJaxpr:
    """The same step, but for rounding. Most come back as they are."""
    sums = [eqn for eqn in closed.eqns if note_of(eqn) is Note.SUM_OF]
    if not sums:
        return closed
    sources, splices, calls = _GradientSources(closed), {}, {}
    for eqn in sums:
        source = sources.of(eqn.invars[1])
        if source is None or (splice := _factored(source, eqn, replicas)) is None:
            continue
        if source.call is None:
            splices[id(eqn)] = splice
        else:
            calls[id(source.call)] = _inlined(source.call)
    if calls:
        return with_factored_sums(jaxprs.spliced(closed, calls), replicas)
    return (
        jax_compat.without_dead_code(jaxprs.spliced(closed, splices), 0)[0] if splices else closed
    )


def _inlined(call: jex.JaxprEqn) -> Splice:
    body: Any = jaxprs.called_jaxpr(call)
    return Splice(lambda *args: jaxprs.evaluate(body, args), call.invars, call.outvars)


def _factored(source: _GradientSource, note: jex.JaxprEqn, replicas: ReplicaMesh) -> Splice | None:
    """What computes the sum that `note` marks from gathered rows, if that pays."""
    eqn, dims = source.eqn, note.params["detail"]
    total: Callable[..., jax.Array]
    if _is_product_of_rows(eqn):
        factors, total = eqn.invars, _sum_of_products
        sizes = [type_of(x).size for x in factors]
        rows = replicas.size * math.prod(shape_of(factors[0])[i] for i in _contracted(eqn)[0])
        is_shared_out = math.prod(dim.num_shards for dim in dims) == replicas.size
        # Replicas that repeat a product must round alike, or their weights would drift apart.
        may_repeat = replicas.has_slow_link and replicas.has_like_processors
        if not (is_shared_out or (may_repeat and rows <= _MOST_REPEATED_ROWS)):
            return None
    elif source.starts_from_zeros and _is_scatter_of_rows(eqn):
        factors, total = eqn.invars[2:0:-1], _sum_of_scatters
        sizes = [type_of(factors[0]).size]  # The indices are too few to count.
    else:
        return None
    most = type_of(eqn.outvars[0]).size / (_LEAST_SAVING * replicas.size)
    if not all(sizes) or sum(sizes) > most:
        return None
    summed = functools.partial(total, source, dims, replicas)
    return Splice(lambda *xs: [summed(*xs)], factors, note.outvars[:1])


def _contracted(dot: jex.JaxprEqn) -> tuple[Sequence[int], Sequence[int]]:
    return dot.params["dimension_numbers"][0]


def _is_product_of_rows(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive.name == "dot_general" and not any(eqn.params["dimension_numbers"][1])


def _is_scatter_of_rows(eqn: jex.JaxprEqn) -> bool:
    """Whether the first axis of its indices and of its updates counts separate updates."""
    if eqn.primitive.name != "scatter-add":
        return False
    numbers = eqn.params["dimension_numbers"]
    has_rows = len(shape_of(eqn.invars[1])) > 1 and 0 not in numbers.update_window_dims
    return has_rows and not numbers.operand_batching_dims


def _sum_of_products(
    source: _GradientSource, dims: DimShardings, replicas: ReplicaMesh, *factors: jax.Array
) -> jax.Array:
    """Each replica multiplies only the columns that make its own shard."""
    axes = list(range(len(shape_of(source.eqn.outvars[0]))))  # For each axis of the gradient.
    for eqn in source.finishing:
        axes = [axes[i] for i in eqn.params.get("permutation", range(len(axes)))]
    own, first = [], 0
    for x, contracted in zip(factors, _contracted(source.eqn)):
        free = [i for i in range(x.ndim) if i not in contracted]
        rows = x.transpose(*contracted, *free).reshape(-1, *(x.shape[i] for i in free))
        moved = (dataclasses.replace(dim, axis=1 + axes[dim.axis] - first) for dim in dims)
        its_dims = tuple(dim for dim in moved if 0 < dim.axis <= len(free))
        own.append(shard_ops.take(ops.all_gather(rows, Group.of(replicas)), its_dims, replicas))
        first += len(free)
    product = _finished(source, product_over_rows(source.eqn, *own))
    # Zeros times an infinite factor would leave NaN in the padding.
    return shard_ops.with_zero_padding(product, dims, replicas)


def _sum_of_scatters(
    source: _GradientSource,
    dims: DimShardings,
    replicas: ReplicaMesh,
    updates: jax.Array,
    indices: jax.Array,
) -> jax.Array:
    eqn, group = source.eqn, Group.of(replicas)
    table = lax.scatter_add(
        jaxprs.zeros_for(eqn.outvars[0]),
        ops.all_gather(indices, group),
        ops.all_gather(updates, group),
        eqn.params["dimension_numbers"],
        mode=eqn.params["mode"],
    )
    return shard_ops.take(_finished(source, table), dims, replicas)


def _finished(source: _GradientSource, x: jax.Array) -> jax.Array:
    for eqn in source.finishing:
        (x,) = jaxprs.bind(eqn, [x])
    return x
