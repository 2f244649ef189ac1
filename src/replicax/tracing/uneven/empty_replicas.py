"""Lets common code be traced for a replica that has no rows."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from replicax.core import arrays, jax_compat

_patching = threading.RLock()


class EmptyReplicaAids:
    """Two changes to traced arrays, for the traces of one uneven step.

    `x.reshape(len(x), -1)` has no answer for zero rows, so it takes the one that the same reshape
    had on the replicas with rows. And JAX turns an empty `x[...]` into a constant, which would
    drop the collectives behind `x` from this replica's backward pass alone.
    """

    def __init__(self) -> None:
        self._inferred: set[tuple[tuple[int, ...], int]] = set()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            _patching,
            jax_compat.tracer_method("reshape", self._reshape),
            jax_compat.tracer_method("__getitem__", self._getitem),
        ):
            yield

    def _reshape(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def reshape(x: Any, *args: Any, **options: Any) -> Any:
            shape = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
            is_inferred = all(isinstance(n, int) for n in shape) and list(shape).count(-1) == 1
            if threading.get_ident() != self._thread or not is_inferred:
                return original(x, *args, **options)
            pattern = (*x.shape, -2, *shape)
            if known := -math.prod(shape):
                self._inferred.add((pattern, x.size // known))
            elif len(lengths := self._lengths_for(pattern)) == 1:
                args = (arrays.with_length(shape, list(shape).index(-1), lengths.pop()),)
            return original(x, *args, **options)

        return reshape

    def _lengths_for(self, pattern: tuple[int, ...]) -> set[int]:
        """What -1 stood for in the reshapes that differ from this one only where it has zeros."""
        return {
            length
            for seen, length in self._inferred
            if len(seen) == len(pattern)
            and all(a == b or (a == 0 and b > 0) for a, b in zip(pattern, seen))
        }

    def _getitem(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def getitem(x: Any, index: Any) -> Any:
            result = original(x, index)
            if (
                threading.get_ident() == self._thread
                and isinstance(x, jax.Array)
                and result.size == 0
                and arrays.is_inexact(result.dtype)
            ):
                return result + jnp.sum(x, dtype=result.dtype)
            return result

        return getitem
