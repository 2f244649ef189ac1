"""The JAX settings that change results, which other processes must take over from this one."""

import contextlib
from collections.abc import Iterator, Mapping

import jax

# Each has a context manager in `jax`, named like the setting without its prefix.
_NAMES = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)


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
