"""`accumulate_gradients`: one step's gradient, computed a micro-batch at a time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.core import arrays, nnx_graph
from replicax.core.context import current, entered
from replicax.core.counts import require_count
from replicax.core.host_columns import ColumnStandIn
from replicax.core.state_tree import is_equinox_module
from replicax.strategies.context import require_replica_context
from replicax.strategies.replica_context import distinct_lengths
from replicax.tracing.global_view.rows import constrained
from replicax.training.losses import count_replicas, divide_or_zero


def accumulate_gradients(
    fn: Callable[[Any, Any], Any],
    params: Any,
    batch: Any,
    *,
    microbatches: int,
    has_aux: bool = False,
) -> tuple[Any, Any]:
    """Differentiates a weighted mean loss in micro-batches, which need less memory than the batch.

    The result is that of `jax.value_and_grad` of `rx.weighted_average_loss` on the whole batch,
    however the weight is spread over the micro-batches. The sums are kept in float32.

    Args:
        fn: `fn(params, rows)` returns `(loss_sum, weight)` for one micro-batch: the sum of its
            weighted losses, and the sum of its weights, which is not differentiated.
        params: A pytree to differentiate. Of an NNX object, alone or inside it, the `nnx.Param`s
            are differentiated, and the other state is updated in place.
        batch: A pytree of arrays with any one number of rows. An array of strings can be ignored
            or returned in `aux`. Other leaves reach `fn` whole.
        microbatches: How many to make. Micro-batch `i` has the rows `i::microbatches`.
        has_aux: Whether `fn` returns `((loss_sum, weight), aux)`. Arrays in `aux` with an entry
            for each row come back for all rows in order, also if they are flattened to rows times
            tokens. The others are summed.

    Returns:
        `(loss, grads)`, or `((loss, aux), grads)`. Both the loss and the gradients are this
        replica's share, so pass the gradients to `Optimizer.apply_gradients`.

    >>> def loss_sum_and_weight(w, rows):
    ...     return jnp.sum(w * rows["x"] * rows["mask"]), jnp.sum(rows["mask"])
    >>> batch = {"x": jnp.array([4.0, 0.0, 0.0]), "mask": jnp.array([1.0, 3.0, 0.0])}
    >>> loss, grad = rx.accumulate_gradients(loss_sum_and_weight, 2.0, batch, microbatches=2)
    >>> float(loss), float(grad)
    (2.0, 1.0)
    """
    count_replicas("`accumulate_gradients`")
    if isinstance(microbatches, jax.core.Tracer):
        raise TypeError(
            "`microbatches` must be a Python int, but is traced. Numbers in `args` are traced, so "
            "close over it instead."
        )
    rows = _Microbatches(batch, require_count("microbatches", microbatches))
    model = _SplitParameters(params)
    loop = _Loop(fn, model, rows, has_aux)
    sums = loop.start()
    stacks: list[Any] = []
    for run in rows.runs:
        try:
            sums, aux = loop.add(sums, run)
        except Exception:
            # This replica has fewer rows than another. It joins that one's last micro-batches only
            # for their collectives, and the merging of the traces notices if it misses any.
            if run.size or not stacks:
                raise
        else:
            stacks.append(aux)
    model.objects.update(sums.state)
    total = require_replica_context().all_reduce("sum", sums.weight)
    loss = divide_or_zero(sums.loss, total)
    means = (divide_or_zero(g, total).astype(x.dtype) for g, x in zip(sums.grads, model.trained))
    grads = model.gradients(list(means))
    return ((loss, loop.combined_aux(stacks, sums.state)) if has_aux else loss), grads


class _Run(NamedTuple):
    """The micro-batches from `start` to `stop`, which have `size` rows each on this replica."""

    start: int
    stop: int
    size: int


class _Microbatches:
    """Cuts a batch by taking every n-th row, so that under `strategy.jit` no row changes device."""

    def __init__(self, batch: Any, count: int) -> None:
        paths, self._tree = jax.tree.flatten_with_path(batch, arrays.is_number_list)
        self._leaves = [leaf for _, leaf in paths]
        self.arrays: dict[int, jax.Array] = {}
        self._columns: dict[int, Any] = {}  # By negative numbers, since the step has its own.
        names: dict[Any, Any] = {}
        for i, (path, leaf) in enumerate(paths):
            if arrays.is_number_list(leaf) or hasattr(type(leaf), "__array__"):
                name = f"batch{jax.tree_util.keystr(path)}"
                if _holds_objects(leaf):
                    if np.ndim(leaf):
                        self._columns[~i], self._leaves[i] = leaf, ColumnStandIn(~i, name)
                elif (x := arrays.as_array(leaf, name)).ndim:
                    self.arrays[i] = jnp.asarray(x)
                    names.setdefault(len(x), name)
        if len(names) != 1:
            found = " and ".join(f"{name} has {n} rows" for n, name in names.items())
            raise ValueError(
                "`accumulate_gradients` needs arrays with one number of rows, but "
                f"{found or 'the batch has none'}. Let `fn` close over what has no rows."
            )
        (self.rows,) = names
        # All replicas must make the same loops, since `fn` may hold collectives.
        lengths = distinct_lengths(next(iter(self.arrays.values())))
        self._count = count = max(1, min(count, max(lengths)))
        ends = sorted({0, count, *(length % count for length in lengths)})
        self.runs = [
            _Run(start, stop, len(range(start, self.rows, count)))
            for start, stop in itertools.pairwise(ends)
        ]
        self._longest = self.runs[0].size

    def stacked(self, run: _Run) -> list[jax.Array]:
        """Each array, with an axis for the run's micro-batches in front of the rows."""
        stacks = []
        for x in self.arrays.values():
            padded = arrays.pad_to(x, (self._longest * self._count, *x.shape[1:]))
            grid = padded.reshape(self._longest, self._count, *x.shape[1:])
            stacks.append(jnp.swapaxes(grid[: run.size, run.start : run.stop], 0, 1))
        return stacks

    def joined(self, stacks: Sequence[jax.Array], per_row: int) -> jax.Array:
        """Undoes `stacked`, from the stack of each run. Each row has `per_row` entries."""
        rest, longest = stacks[0].shape[2:], self._longest
        full = jnp.concatenate(
            [arrays.pad_to(x, (len(x), longest * per_row, *rest)) for x in stacks]
        )
        by_row = jnp.swapaxes(full.reshape(len(full), longest, per_row, *rest), 0, 1)
        return by_row.reshape(longest * len(full) * per_row, *rest)[: self.rows * per_row]

    def with_columns(self, aux: Any) -> Any:
        """`aux`, with the batch's arrays of strings where it has their stand-ins."""
        return jax.tree.map(
            lambda x: self._columns.get(x.leaf_number, x) if type(x) is ColumnStandIn else x,
            aux,
            is_leaf=lambda x: type(x) is ColumnStandIn,
        )

    def build(self, values: Sequence[jax.Array]) -> Any:
        """One micro-batch as `fn` sees it."""
        if current.global_view and (trace_state := current.trace_state) is not None:
            values = [constrained(x, {0: trace_state.replicas.axes}) for x in values]
        given = dict(zip(self.arrays, values))
        return self._tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self._leaves))


def _holds_objects(leaf: Any) -> bool:
    """True for strings, dates and the like, in a NumPy array or a pandas Series."""
    return getattr(getattr(leaf, "dtype", None), "kind", None) in tuple("MOSTUm")


class _NnxObjects:
    """The NNX objects anywhere in `params`, split together so that tied weights stay tied."""

    def __init__(self, params: Any) -> None:
        nnx = self._nnx = nnx_graph.loaded_nnx()

        def is_object(node: object) -> bool:
            return nnx is not None and isinstance(node, nnx.Pytree)

        nodes, self._tree = jax.tree.flatten(params, is_object)
        self._objects = {i: node for i, node in enumerate(nodes) if is_object(node)}
        # In `params` each object gives way to its `nnx.Param`s. `state` has all else in them.
        self.params, self.state = params, None
        if self._objects:
            self._graphdef, own, self.state = nnx.split(self._objects, nnx.Param, ...)
            for i in self._objects:
                nodes[i] = own[i] if i in own else nnx.State({})
            self.params = self._tree.unflatten(nodes)

    def call(
        self, fn: Callable[[Any, Any], Any], params: Any, state: Any, rows: Any
    ) -> tuple[Any, Any]:
        """The result of `fn` on new objects, and their state after it."""
        if not self._objects:
            return fn(params, rows), None
        nnx, nodes = self._nnx, self._tree.flatten_up_to(params)
        own = nnx.State({i: nodes[i].raw_mapping for i in self._objects})
        made = nnx.merge(self._graphdef, own, state, copy=True)
        result = fn(self._tree.unflatten(made.get(i, x) for i, x in enumerate(nodes)), rows)
        return result, nnx.split(made, nnx.Param, ...)[2]

    def update(self, state: Any) -> None:
        for i, original in self._objects.items():
            if i in state:
                self._nnx.update(original, state[i])


class _SplitParameters:
    """Splits `params` into the arrays to differentiate, and NNX state that micro-batches change."""

    def __init__(self, params: Any) -> None:
        self.objects = _NnxObjects(params)
        params = self.objects.params
        self._leaves, self._tree = jax.tree.flatten(params)
        is_bare = self._tree.num_nodes == 1
        flags = [
            _is_differentiable(leaf, node)
            for node in jax.tree.leaves(params, is_equinox_module)
            for leaf in jax.tree.leaves(node)
        ]
        self._at = [i for i, flag in enumerate(flags) if flag]
        if not self._at:
            found = f"is {params!r:.60}" if is_bare else "holds none"
            raise TypeError(f"`params` must hold arrays of floats to differentiate, but {found}.")
        self.trained = [jnp.asarray(self._leaves[i]) for i in self._at]

    def call(
        self, fn: Callable[[Any, Any], Any], trained: Sequence[jax.Array], state: Any, rows: Any
    ) -> tuple[Any, Any]:
        """The result of `fn`, and the state after it."""
        given = dict(zip(self._at, trained))
        params = self._tree.unflatten(given.get(i, x) for i, x in enumerate(self._leaves))
        with entered(in_microbatch=True):
            return self.objects.call(fn, params, state, rows)

    def gradients(self, values: Sequence[jax.Array]) -> Any:
        """The parameters' pytree, with None for what is not differentiated."""
        return self._tree.unflatten(map(dict(zip(self._at, values)).get, range(len(self._leaves))))


def _is_differentiable(leaf: Any, holder: Any) -> bool:
    if isinstance(leaf, (float, complex)):
        return not is_equinox_module(holder)  # There a Python number is a setting.
    return isinstance(leaf, arrays.ARRAY_TYPES) and arrays.is_inexact(leaf.dtype)


class _Sums(NamedTuple):
    loss: jax.Array
    weight: jax.Array
    grads: list[jax.Array]
    state: Any


class _Loop:
    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        model: _SplitParameters,
        rows: _Microbatches,
        has_aux: bool,
    ) -> None:
        self._fn, self._model, self._rows, self._has_aux = fn, model, rows, has_aux

    def start(self) -> _Sums:
        zero = jnp.zeros((), jnp.result_type(float))
        grads = [jnp.zeros(x.shape, ops.accumulator_dtype(x.dtype)) for x in self._model.trained]
        return _Sums(zero, zero, grads, self._model.objects.state)

    def add(self, sums: _Sums, run: _Run) -> tuple[_Sums, Any]:
        """The sums after these micro-batches, and their stacked auxiliary results."""

        def add_one(sums: _Sums, values: list[jax.Array]) -> tuple[_Sums, Any]:
            differentiate = jax.value_and_grad(self._evaluate, has_aux=True)
            (loss, (weight, aux, state)), grads = differentiate(
                self._model.trained, sums.state, values
            )
            if run.size:  # The loss of no rows may be a NaN, as a mean times a count is.
                loss, weight = (x.astype(sums.loss.dtype) for x in (loss, weight))
                sums = sums._replace(loss=sums.loss + loss, weight=sums.weight + weight)
            added = [total + g.astype(total.dtype) for total, g in zip(sums.grads, grads)]
            return sums._replace(grads=added, state=state), aux

        stacks = self._rows.stacked(run)
        if run.start:  # Otherwise XLA may overlap two runs, and hold the activations of both.
            stacks, grads = lax.optimization_barrier((stacks, sums.grads))
            sums = sums._replace(grads=grads)
        return lax.scan(add_one, sums, stacks)

    def _evaluate(
        self, trained: Sequence[jax.Array], state: Any, values: Sequence[jax.Array]
    ) -> tuple[jax.Array, tuple[jax.Array, Any, Any]]:
        result, state = self._model.call(self._fn, trained, state, self._rows.build(values))
        match result, self._has_aux:
            case ((loss, weight), aux), True:
                pass
            case (loss, weight, aux), True:
                pass
            case (loss, weight), False if not isinstance(loss, (tuple, list)):
                aux = None
            case _:
                raise TypeError(
                    "`fn` must return `(loss_sum, weight)`, or with `has_aux=True`, `((loss_sum, "
                    f"weight), aux)`, but it returns {jax.tree.map(jnp.shape, result)!r:.120} as "
                    "shapes."
                )
        loss, weight = _one_number(loss, "loss_sum"), _one_number(weight, "weight")
        return loss, (weight, aux, state)

    def combined_aux(self, stacks: Sequence[Any], state: Any) -> Any:
        runs = self._rows.runs

        def combine(per_row: int | None, *parts: jax.Array) -> jax.Array:
            if per_row is not None:
                return self._rows.joined(parts, per_row)
            wide = (
                ops.accumulator_dtype(parts[0].dtype) if arrays.is_inexact(parts[0].dtype) else None
            )
            real = (x if run.size else x[:0] for x, run in zip(parts, runs))
            return jnp.sum(jnp.concatenate(list(real)), axis=0, dtype=wide)

        leaves, tree = zip(*map(jax.tree.flatten, stacks))
        combined = map(combine, self._entries_per_row(stacks[0], state), *leaves)
        return self._rows.with_columns(tree[0].unflatten(combined))

    def _entries_per_row(self, stack: Any, state: Any) -> list[int | None]:
        """For each auxiliary result, how many entries on its first axis belong to one row, if any.

        One shape cannot tell four rows from four classes, so `fn` is traced for more rows too.
        """
        found = jax.tree.leaves_with_path(stack)
        if all(x.ndim == 1 for _, x in found):
            return [None] * len(found)
        size = self._rows.runs[0].size
        more = 2 * max(size, 1)
        counts: list[int | None] = []
        for (path, x), y in zip(found, self._traced_aux(state, more).out_avals):
            count = y.shape[0] // more if y.shape else 0
            has_rows = (x.shape[1:], y.shape[:1]) == ((size * count, *y.shape[1:]), (more * count,))
            if x.shape[1:] != y.shape and not (has_rows and self._is_row_major(state, count)):
                raise ValueError(
                    f"aux{jax.tree_util.keystr(path)} has shape {x.shape[1:]} for {size} rows and "
                    f"{y.shape} for {more}. Put its rows on the first axis, with each row's "
                    "entries together, or sum over them."
                )
            counts.append(count if x.shape[1:] != y.shape else None)
        return counts

    def _traced_aux(self, state: Any, rows: int) -> jex.ClosedJaxpr:
        types = [
            jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in self._rows.arrays.values()
        ]
        return jax.make_jaxpr(lambda x: self._evaluate(self._model.trained, state, x)[1][1])(types)

    def _is_row_major(self, state: Any, count: int) -> bool:
        """Whether each array of `count` entries a row has a row's entries next to each other.

        With a rare prime as a factor of the row count, an axis's length shows if it holds rows.
        """
        if count == 1:
            return True
        prime = next(p for p in (13, 17, 19, 23, 29) if count % p)
        rows = prime * max(self._rows.runs[0].size, 1)
        for eqn in jaxprs.all_equations(self._traced_aux(state, rows)):
            if eqn.primitive.name not in ("concatenate", "reshape", "tile"):
                continue
            old, new = jaxprs.shape_of(eqn.invars[0]), jaxprs.shape_of(eqn.outvars[0])
            axis = next((i for i, n in enumerate(old) if n and n % rows == 0), None)
            merged = next((i for i, n in enumerate(new) if n and n % rows == 0), None)
            if (
                axis is None
                or merged is None
                or new[merged] == old[axis]
                or count * rows % new[merged]
            ):
                continue
            is_in_front = math.prod(old[:axis]) <= math.prod(new[:merged])
            if eqn.primitive.name != "reshape" or not is_in_front:
                return False
        return True


def _one_number(value: Any, name: str) -> jax.Array:
    x = jnp.asarray(arrays.as_array(value, f"The {name} that `fn` returns"))
    if x.ndim:
        raise ValueError(
            f"The {name} that `fn` returns has shape {x.shape}, but must be one number. Sum it "
            "over the micro-batch."
        )
    return x
