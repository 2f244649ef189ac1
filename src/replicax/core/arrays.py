"""Small helpers on single arrays: checking user input, padding and cropping."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Shape: TypeAlias = tuple[int, ...]

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)
NUMBER_TYPES = (bool, int, float, complex)
# Common dtypes that JAX never converts, so that hot paths can skip `as_array` for them.
CANONICAL_DTYPES = frozenset(
    map(np.dtype, ("float32", "float16", "int32", "uint32", "int8", "uint8", "bool"))
)


def is_key(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_number_dtype(dtype: np.dtype) -> bool:
    """True for numbers and bools. NumPy counts durations as integers, which would drop the unit."""
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def require_no_gaps(value: Any, what: str) -> None:
    """Refuses masked entries and pandas's missing integers, which NumPy would turn into numbers."""
    if type(value) is np.ndarray:
        return
    if type(value) is list:
        for item in value:
            if not isinstance(item, NUMBER_TYPES):
                require_no_gaps(item, what)
    elif isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(
            f"{what} is a masked array, and JAX would read the values under its mask. Pass "
            "`x.filled(0)`, and `x.mask` as an array of its own."
        )
    elif hasattr(type(value), "hasnans") and value.dtype.kind in "biu" and value.hasnans:
        raise TypeError(
            f"{what} has missing values, which {value.dtype} cannot hold in JAX. Pass "
            "`x.fillna(0)`, and `x.isna()` as an array of its own."
        )


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype object. Those of random keys and of other libraries stay as they are."""
    return dtype if hasattr(dtype, "name") else jnp.dtype(dtype)


def is_number_list(value: object) -> bool:
    """True for a nested list of Python numbers, which counts as one array."""
    return (
        type(value) is list
        and bool(value)
        and all(isinstance(item, NUMBER_TYPES) or is_number_list(item) for item in value)
    )


def as_array(value: Any, what: str, dtype: Any = None, *, canonical: bool = True) -> Any:
    """`value` as a JAX or NumPy array of a dtype that JAX has, with no transfer to a device.

    `what` names the value in errors. Integers that JAX would silently wrap are refused.
    Without `canonical`, host data keeps its own dtype.
    """
    if not isinstance(value, jax.Array) and hasattr(value, "__jax_array__"):
        value = value.__jax_array__()
    if isinstance(value, (list, tuple)) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array):
        return value if dtype is None or value.dtype == dtype else value.astype(dtype)
    require_no_gaps(value, what)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {error}") from None
    if not is_number_dtype(array.dtype):
        found = f"of dtype {array.dtype}" if array.ndim else f"a {type(value).__name__}"
        raise TypeError(f"{what} is {found}, but JAX takes only numbers. Convert it to numbers.")
    target = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    if array.dtype == target or not canonical:
        return array
    if array.dtype.kind in "iu" and target.kind in "iu" and array.size:
        limits = np.iinfo(target)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"{what} holds {extreme}, which does not fit {target} and would wrap round. "
                    "Map the values to a smaller range, or use 64 bits with "
                    "`jax.config.update('jax_enable_x64', True)`."
                )
    return array.astype(target)


def strongly_typed(x: Any) -> jax.Array:
    """Drops JAX's weak type, so that a result fed back in does not cause a second trace."""
    x = jnp.asarray(x)
    return lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x


def pad_to(x: Any, shape: Sequence[int]) -> Any:
    """Appends zeros on each axis up to `shape`. NumPy arrays stay on the host."""
    if tuple(np.shape(x)) == tuple(shape):
        return x
    extra = [want - have for want, have in zip(shape, x.shape)]
    if isinstance(x, np.ndarray):
        return np.pad(x, [(0, n) for n in extra])
    if is_key(x.dtype):
        data = jax.random.key_data(x)
        padded = pad_to(data, (*shape, *data.shape[x.ndim :]))
        return jax.random.wrap_key_data(padded, impl=jax.random.key_impl(x))
    return lax.pad(x, np.zeros((), x.dtype), [(0, n, 0) for n in extra])


def crop_to(x: Any, shape: Sequence[int]) -> Any:
    """Undoes `pad_to`."""
    return x if tuple(np.shape(x)) == tuple(shape) else lax.slice(x, (0,) * len(shape), shape)


def with_length(shape: Sequence[int], axis: int, length: int) -> Shape:
    """`shape` with another length on one axis."""
    changed = list(shape)
    changed[axis] = length
    return tuple(changed)


def bounding_shape(shapes: Sequence[Sequence[int]]) -> Shape:
    return tuple(max(lengths) for lengths in zip(*shapes))


def balanced_sizes(total: int, count: int) -> list[int]:
    """Splits `total` as evenly as possible, larger sizes first: 5 in 4 is 2, 1, 1, 1."""
    size, extra = divmod(total, count)
    return [size + (i < extra) for i in range(count)]


def checked_int(axis: object, caller: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, (int, np.integer)):
        raise TypeError(f"`{caller}` needs a Python int for `axis`, but got {axis!r}.")
    return int(axis)


def checked_axis(axis: object, shape: Sequence[int], caller: str) -> int:
    """`axis` counted from the front, or an error that names `caller`."""
    axis = checked_int(axis, caller)
    if not -len(shape) <= axis < len(shape):
        fix = f"Use 0 to {len(shape) - 1}." if shape else "Give a scalar an axis with `x[None]`."
        raise ValueError(
            f"`{caller}` got axis {axis}, which is out of range for shape {tuple(shape)}. {fix}"
        )
    return axis % len(shape)


def describe(shape: Sequence[int], dtype: DTypeLike) -> str:
    """The short form that JAX prints, such as float32[4,3]."""
    return f"{getattr(dtype, 'name', dtype)}[{','.join(map(str, shape))}]"
