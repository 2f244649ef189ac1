"""`pipeline`: pipeline parallelism over stacked layers, on the GPipe schedule.

All stages run in one `vmap` whose axis is sharded over the stage axis, and a `jnp.roll` along it
hands each microbatch on. So the compiler writes the communication, and `jax.grad` the way back.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.context import warn
from replicax.core.counts import require_count
from replicax.jaxprs.equations import Atom
from replicax.tracing.global_view.rows import constrained

_X = TypeVar("_X")
_Arrays = list[jax.Array]


def pipeline(
    layer: Callable[[_X, Any], _X], stacked_params: Any, x: _X, *, axis: str, microbatches: int
) -> _X:
    """Applies stacked layers in order, with consecutive groups of them on the stages of `axis`.

    The result and its gradients are those of a loop over the layers, for any row count. Shard
    the layers to match, with a rule such as `{"layers": P("stage")}`. Where there is no mesh, as
    outside a step, it is that loop.

    Args:
        layer: Takes some rows of `x` and one layer's parameters, and returns the new rows. It must
            treat each row on its own. Wrap it in `jax.checkpoint` to save memory.
        stacked_params: A pytree whose arrays count the layers on axis 0.
        x: An array with rows on axis 0, or a pytree of them. Put a mask for each row here too.
        axis: The mesh axis of the stages. Its size must divide the number of layers.
        microbatches: Into how many parts the rows are cut. With S stages, each is idle for S - 1
            of `microbatches` + S - 1 turns.

    Returns:
        The last layer's output, with the structure and shapes of `x`.

    >>> rules = rx.RulePartitioner({"scale": jax.P("stage")})
    >>> strategy = rx.MirroredStrategy(mesh={"data": -1, "stage": 2}, variable_partitioner=rules)
    >>> layers = strategy.place({"scale": jnp.array([1.0, 2.0, 3.0, 4.0])})
    >>> @strategy.jit
    ... def forward(layers, x):
    ...     return rx.pipeline(lambda x, p: x * p["scale"], layers, x, axis="stage", microbatches=2)
    >>> forward(layers, jnp.arange(3.0)).tolist()
    [0.0, 24.0, 48.0]
    """
    microbatches = require_count("microbatches", microbatches)
    stages = _stage_count(axis)
    flat = _FlatLayer(layer, stacked_params, x)
    if flat.num_layers % stages:
        raise ValueError(
            f"{flat.num_layers} layers do not divide over the {stages} stages of the mesh axis "
            f"{axis!r}. Give the axis a size that divides {flat.num_layers}."
        )
    if stages == 1:
        rows = lax.scan(lambda rows, params: (flat(rows, params), None), flat.rows, flat.params)[0]
    else:
        rows = _in_stages(flat, axis, stages, microbatches)
    return flat.rows_tree.unflatten(rows)


def _stage_count(axis: str) -> int:
    if not isinstance(axis, str):
        raise TypeError(f"`axis` must name a mesh axis, such as 'stage', but is {axis!r}.")
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return 1
    if axis not in mesh.axis_names:
        raise ValueError(
            f"`pipeline` got the unknown axis {axis!r}: the mesh has {mesh.axis_names}. Add it, as "
            f"in `mesh={{'data': -1, {axis!r}: 4}}`. Its size may be 1."
        )
    if axis not in mesh.auto_axes and mesh.shape[axis] > 1:
        raise ValueError(
            f"`pipeline` needs an axis that is left to the compiler, but {axis!r} counts replicas "
            "or is explicit. Give the stages an axis of their own, after the first of the "
            "strategy's `mesh`."
        )
    return mesh.shape[axis]


class _FlatLayer:
    """The user's layer as a function of two lists of arrays, and the checked values of those."""

    def __init__(self, layer: Callable[[Any, Any], Any], stacked_params: Any, x: Any) -> None:
        self._layer = layer
        self._leaves, self._params_tree = jax.tree.flatten(stacked_params)
        self.rows_tree = jax.tree.structure(x)
        self.params, self.num_layers = _with_one_length(stacked_params, "stacked_params", "layers")
        self.rows, self.num_rows = _with_one_length(x, "x", "rows")
        if len(self.rows) < self.rows_tree.num_leaves:
            raise TypeError(
                "`x` of `pipeline` may hold only arrays. Let the layer close over the rest."
            )

    def __call__(self, rows: _Arrays, params: _Arrays) -> _Arrays:
        values = iter(params)
        leaves = [next(values) if _is_array(leaf) else leaf for leaf in self._leaves]
        one_layer, x = self._params_tree.unflatten(leaves), self.rows_tree.unflatten(rows)
        result, tree = jax.tree.flatten(self._layer(x, one_layer))
        before, after = (
            [arrays.describe(jnp.shape(y), jnp.result_type(y)) for y in each]
            for each in (rows, result)
        )
        if (tree, after) != (self.rows_tree, before):
            raise TypeError(
                f"The layer of `pipeline` takes {self.rows_tree.unflatten(before)} and returns "
                f"{tree.unflatten(after)}. Return only the new `x`, with the same types. Pass any "
                "other array that has rows inside `x`, so that it is cut into microbatches too."
            )
        if any(new is not old for new, old in zip(jax.tree.leaves(one_layer), leaves)):
            raise ValueError(
                "The layer of `pipeline` changes its own state, such as batch statistics or an "
                "`nnx.Rngs`, and that change would be lost. Keep such a layer outside the "
                "pipeline. For dropout, pass a random key for each row inside `x`."
            )
        return result


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _with_one_length(tree: Any, name: str, counted: str) -> tuple[_Arrays, int]:
    """The arrays of `tree`, and the length of axis 0 that they all have."""
    found = {
        name + jax.tree_util.keystr(path): jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if _is_array(leaf)
    }
    examples = {x.shape[:1]: f"{path} has the shape {x.shape}" for path, x in found.items()}
    if len(examples) != 1 or () in examples:
        fault = " and ".join(examples.values()) or "it has no array"
        raise ValueError(
            f"Each array of `{name}` must count the {counted} on axis 0, but {fault}. Stack the "
            f"{counted}, and let the layer close over what they share."
        )
    (shape,) = examples
    return list(found.values()), shape[0]


def _in_stages(flat: _FlatLayer, axis: str, stages: int, microbatches: int) -> _Arrays:
    def on_stages(values: _Arrays) -> _Arrays:
        return [constrained(x, {0: (axis,)}) for x in values]

    def for_each_stage(values: _Arrays) -> _Arrays:
        return on_stages([jnp.broadcast_to(x, (stages, *x.shape)) for x in values])

    feed = [_cut(x, microbatches, idle_turns=stages - 1) for x in flat.rows]
    first, one_layer = [x[0] for x in feed], [x[0] for x in flat.params]
    if microbatches > 1:
        _warn_if_rows_mix(flat, one_layer)
    layer, shared = _with_closure_as_argument(flat, first, one_layer)
    per_stage = flat.num_layers // stages
    stacks = on_stages([x.reshape(stages, per_stage, *x.shape[1:]) for x in flat.params])
    weights = stacks, for_each_stage(shared)

    def stage(rows: _Arrays, stack: _Arrays, shared: _Arrays) -> _Arrays:
        return lax.scan(lambda rows, params: (layer(rows, params, shared), None), rows, stack)[0]

    # A `shard_map` over all axes must be told of the stages. One over some axes cannot be.
    is_told = all(axis in axes for axes in _manual_axes(flat, first, one_layer))
    all_stages = jax.vmap(stage, spmd_axis_name=axis if is_told else None)

    def turn(held: _Arrays, inputs: tuple[jax.Array, _Arrays]) -> tuple[_Arrays, _Arrays]:
        number, entering = inputs
        position = jnp.arange(stages)
        rows = [
            _where_stage(position == 0, new, jnp.roll(old, 1, axis=0))
            for new, old in zip(for_each_stage(entering), held)
        ]
        masked = jax.tree.map(
            lambda x: _mask_gradient(x, position <= number) if arrays.is_inexact(x.dtype) else x,
            weights,
        )
        done = on_stages(all_stages(on_stages(rows), *masked))
        return done, done

    start = for_each_stage(lax.stop_gradient(first))
    _, outputs = lax.scan(turn, start, (jnp.arange(microbatches + stages - 1), feed))
    return [_joined(x[stages - 1 :, -1], flat.num_rows) for x in outputs]


def _with_closure_as_argument(
    flat: _FlatLayer, rows: _Arrays, params: _Arrays
) -> tuple[Callable[[_Arrays, _Arrays, _Arrays], _Arrays], _Arrays]:
    """The layer, and the arrays that it closed over and now takes, to mask their gradients too."""
    try:
        layer, closure = jax.closure_convert(lambda rows, params: flat(rows, params), rows, params)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"The layer of `pipeline` gets {len(rows[0])} of the {flat.num_rows} rows at a time. "
            "Any array that has rows, such as a mask, must go inside `x`."
        )
        raise
    # A Variable that the layer reads is a reference, which all stages share.
    is_array = [isinstance(jax.typeof(x), jax.core.ShapedArray) for x in closure]

    def call(rows: _Arrays, params: _Arrays, shared: _Arrays) -> _Arrays:
        given = iter(shared)
        return layer(rows, params, *(next(given) if a else x for x, a in zip(closure, is_array)))

    return call, list(itertools.compress(closure, is_array))


def _manual_axes(flat: _FlatLayer, rows: _Arrays, params: _Arrays) -> list[frozenset[str]]:
    """The mesh axes of each `shard_map` in the layer."""
    eqns = jaxprs.all_equations(jax.make_jaxpr(lambda: flat(rows, params))())
    maps = (eqn for eqn in eqns if eqn.primitive.name == "shard_map")
    return [jax_compat.shard_map_options(eqn)["axis_names"] for eqn in maps]


def _cut(x: jax.Array, microbatches: int, idle_turns: int) -> jax.Array:
    """What enters at each turn. Real rows fill the gaps, since zeros may give a layer NaN."""
    size = -(-len(x) // microbatches)
    x = _repeating_last(x, size * microbatches - len(x))
    # Each microbatch takes every n-th row, so that rows stay on their replica.
    return _repeating_last(x.reshape(size, microbatches, *x.shape[1:]).swapaxes(0, 1), idle_turns)


def _repeating_last(x: jax.Array, count: int) -> jax.Array:
    if not count:
        return x
    return jnp.concatenate([x, jnp.broadcast_to(lax.stop_gradient(x[-1:]), (count, *x.shape[1:]))])


def _joined(parts: jax.Array, num_rows: int) -> jax.Array:
    count, size, *rest = parts.shape
    return parts.swapaxes(0, 1).reshape(count * size, *rest)[:num_rows]


def _where_stage(condition: jax.Array, x: jax.Array, other: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(condition, x.shape, (0,)), x, other)


@jax.custom_jvp
def _mask_gradient(x: jax.Array, has_started: jax.Array) -> jax.Array:
    """`x`, with no gradient on the stages that no microbatch has reached yet.

    They compute on rows that have skipped the earlier layers. If that gives NaN, a cotangent of
    zero would not keep it out of the gradient.
    """
    return x


@_mask_gradient.defjvp
def _mask_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, has_started = primals
    return x, _where_stage(has_started, tangents[0], jnp.zeros_like(x))


def _warn_if_rows_mix(flat: _FlatLayer, one_layer: _Arrays) -> None:
    """Traces the layer for two row counts: an axis whose length differs holds rows."""

    def traced(count: int) -> list[jex.JaxprEqn]:
        rows = [jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x in flat.rows]
        return list(jaxprs.all_equations(jax.make_jaxpr(lambda x: flat(x, one_layer))(rows)))

    try:
        pairs = list(zip(traced(2), traced(3), strict=True))
    except (TypeError, ValueError):  # The layer takes only some counts, or has a fault of its own.
        return
    line = ""
    for eqn, other in pairs:
        # Inside one of JAX's own compiled functions, the line is that of the call before.
        name, line = eqn.primitive.name, jax_compat.source_line(eqn) or line
        before, after = _row_axes(eqn.invars, other.invars), _row_axes(eqn.outvars, other.outvars)
        if name == "random_bits" and after and not before:
            warn(
                f"The layer of `pipeline` draws for all its rows from one random key, at {line}, "
                "so every microbatch gets the same numbers. Pass a key for each row inside `x`."
            )
            return
        # Whole numbers are spared, since a mixture of experts counts its rows to sort them.
        is_float = any(arrays.is_inexact(jaxprs.type_of(x).dtype) for x in eqn.outvars)
        is_running_total = name.startswith("cum") and eqn.params.get("axis") in before
        if is_running_total or (is_float and len(after) < len(before)):
            warn(
                f"The layer of `pipeline` combines rows, with `{name}` at {line}. It sees one "
                "microbatch at a time, so the result may differ from one device's. Keep such a "
                "layer outside the pipeline."
            )
            return


def _row_axes(ours: Sequence[Atom], theirs: Sequence[Atom]) -> list[int]:
    """The axes whose lengths differ between the traces, of the value that has most of them."""
    shapes = (zip(jaxprs.shape_of(a), jaxprs.shape_of(b)) for a, b in zip(ours, theirs))
    differing = ([axis for axis, (m, n) in enumerate(lengths) if m != n] for lengths in shapes)
    return max(differing, key=len, default=[])
