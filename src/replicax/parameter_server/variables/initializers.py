"""Sends a traced initializer to the servers, each of which makes its own shards."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np

from replicax.core import arrays, jax_compat
from replicax.parameter_server.storage.store import ShardKey, ShardStore
from replicax.parameter_server.variables.windows import Window, Windows

_CHUNK_ELEMENTS = 1 << 20
"""A shard is filled in windows of this size, because random numbers need large temporaries."""


class Fill(NamedTuple):
    """Makes one shard. `program` gives the window of the array that starts at its argument."""

    key: ShardKey
    program: jax.export.Exported
    shape: arrays.Shape
    axis: int
    offset: int

    def __call__(self, store: ShardStore) -> None:
        (window,) = self.program.out_avals
        shard, compiled = np.zeros(self.shape, window.dtype), jax.jit(self.program.call)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            if shard.size and window.shape == self.shape:
                shard[...] = compiled(np.uint32(self.offset))
            elif shard.size:
                along, size = np.moveaxis(shard, self.axis, 0), window.shape[self.axis]
                for start in range(0, len(along), size):
                    start = min(start, len(along) - size)
                    part = np.asarray(compiled(np.uint32(self.offset + start)))
                    along[start : start + size] = np.moveaxis(part, self.axis, 0)
        store.put(self.key, shard)


class Initializer:
    """A jaxpr without inputs. It is traced once, so all shards come from the same draw."""

    def __init__(self, closed: jax_compat.AnyJaxpr) -> None:
        self._closed = closed
        self._programs: dict[tuple[int, int, int | None], tuple[jax.export.Exported, bool]] = {}

    def fill(self, key: ShardKey, shape: arrays.Shape, axis: int, offset: int) -> Fill:
        """For the shard of this shape that starts at `offset` along `axis`."""
        if not shape or 0 in shape:
            return Fill(key, self._export(key.leaf, axis, None)[0], shape, axis, offset)
        row = math.prod(shape) // shape[axis]
        program, windowed = self._export(
            key.leaf, axis, min(shape[axis], -(-_CHUNK_ELEMENTS // row))
        )
        if not windowed:
            program, _ = self._export(key.leaf, axis, shape[axis])
        return Fill(key, program, shape, axis, offset)

    def _export(self, output: int, axis: int, size: int | None) -> tuple[jax.export.Exported, bool]:
        if (output, axis, size) not in self._programs:
            made_a_whole = []

            def window(start: jax.Array) -> jax.Array:
                windows = Windows(Window(axis, start, size or 0))
                found = windows.evaluate(self._closed, output)
                result = found.whole() if size is None else found.part()
                made_a_whole.append(windows.made_a_whole)
                return result

            exported = jax.export.export(jax.jit(window), platforms=["cpu"])(np.uint32(0))
            self._programs[output, axis, size] = jax_compat.picklable(exported), not made_a_whole[0]
        return self._programs[output, axis, size]
