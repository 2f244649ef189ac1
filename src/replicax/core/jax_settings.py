"""The JAX settings that change results: for cache keys, and for other processes to take over."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import jax

from replicax.core import jax_compat
from replicax.core.context import without_trace_key

# Each has a context manager in `jax`, named like the setting without its prefix.
_NAMES = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)

_numbers: dict[tuple[object, ...], int] = {}
_next_number = itertools.count()
_latest: tuple[object, int] = (None, -1)


def tracing_settings() -> int:
    """A number that stands for all the settings by which `jax.jit` keeps its traces apart."""
    global _latest
    context, (latest, number) = jax_compat.trace_context(), _latest
    if context != latest:  # To compare is much quicker than to hash.
        with without_trace_key():
            number = _numbers.setdefault(jax_compat.trace_context(), next(_next_number))
        _latest = context, number
    return number


def current_settings() -> dict[str, object]:
    """The values on this thread, by the names that `jax.config.update` takes."""
    return {name: getattr(jax.config, name) for name in _NAMES}


@contextlib.contextmanager
def using_settings(settings: Mapping[str, object]) -> Iterator[None]:
    """Applies another process's `current_settings()` to this thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if getattr(jax.config, name) != value:
                stack.enter_context(getattr(jax, name.removeprefix("jax_"))(value))
        yield
