"""Writes a prefetched gather so that XLA's CPU runtime runs it beside the arithmetic."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax import jaxprs
from replicax.tracing.overlap.ordering import after, in_background, true_after


class Gatherer:
    """Keeps a gather's buffers alive, or XLA gives them to the work beside it, which then waits."""

    def __init__(self) -> None:
        self._may_start: dict[int, jax.Array | None] = {}  # For each layer that has been reached.
        self._in_flight: list[jax.Array] = []
        self._wholes: list[list[jax.Array]] = []  # Of the last two layers.

    def gather(
        self, eqn: jex.JaxprEqn, shard: jax.Array, layer: int, awaited: list[jax.Array]
    ) -> jax.Array:
        """The result of the all-gather `eqn`, which does not start before `awaited` is there."""
        if layer not in self._may_start:
            self._wholes.append([])
            finished = self._wholes.pop(0) if len(self._wholes) > 2 else []
            awaited, self._in_flight = awaited + self._in_flight + finished, []
            self._may_start[layer] = true_after(awaited) if awaited else None
        if (may_start := self._may_start[layer]) is not None:
            shard = after(may_start, shard)
        stacked, scalars = in_background(functools.partial(self.to_carry, eqn), shard)
        self._in_flight += [shard, stacked, *scalars]
        self._wholes[-1].append(whole := self.from_carry(eqn, stacked))
        return whole

    def to_carry(self, eqn: jex.JaxprEqn, shard: jax.Array) -> jax.Array:
        """Gathers along a new first axis. Along another, XLA would add buffers of its own."""
        return eqn.primitive.bind(shard[None], **eqn.params | {"all_gather_dimension": 0})

    def from_carry(self, eqn: jex.JaxprEqn, carried: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(carried, 0, eqn.params["all_gather_dimension"])
        return moved.reshape(jaxprs.shape_of(eqn.outvars[0]))

    def start_for_next_pass(
        self, eqns: Sequence[jex.JaxprEqn], shards: list[jax.Array], is_last: jax.Array
    ) -> Callable[[list[jax.Array]], list[jax.Array]]:
        """Returns a function from this pass's results to the arrays to carry."""
        started = [
            in_background(functools.partial(self.to_carry, eqn), shard, skip=is_last)
            for eqn, shard in zip(eqns, shards)
        ]

        def finish(results: list[jax.Array]) -> list[jax.Array]:
            done = true_after(shards + results + [x for _, scalars in started for x in scalars])
            return [after(done, stacked) for stacked, _ in started]

        return finish
