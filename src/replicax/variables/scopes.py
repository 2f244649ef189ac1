"""Variables that are found by name, as in TensorFlow 1."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from replicax.variables import partitioners
from replicax.variables.owner import current_owner
from replicax.variables.variable import Variable


@dataclasses.dataclass
class VariableScope:
    """What `variable_scope` gives: a name prefix and defaults for `get_variable`."""

    name: str = ""
    reuse: bool | str = False
    partitioner: Any = None
    initializer: Any = None
    dtype: Any = None

    def reuse_variables(self) -> None:
        """Makes `get_variable` return existing Variables for the rest of this scope."""
        self.reuse = True

    def _full_name(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise ValueError(f"A name must be a string that is not empty, but is {name!r}.")
        return f"{self.name}/{name}" if self.name else name


class _Scopes(threading.local):
    innermost = VariableScope()


_scopes = _Scopes()


@contextlib.contextmanager
def variable_scope(
    name: str | VariableScope,
    *,
    partitioner: Any = None,
    reuse: bool | str | None = None,
    initializer: Any = None,
    dtype: Any = None,
) -> Iterator[VariableScope]:
    """Returns a context that sets the prefix and defaults of `get_variable`. Inner ones inherit.

    Args:
        name: The prefix to add, or a scope to enter again.
        partitioner: The default partitioner.
        reuse: With True, Variables must exist already. With `"auto"` they are made if they do not.
        initializer: The default initializer.
        dtype: The default dtype.

    >>> with rx.MirroredStrategy().scope():
    ...     with rx.variable_scope("model", partitioner=rx.fixed_size_partitioner(2)):
    ...         table = rx.get_variable("table", shape=(5, 3))
    >>> table.name, [shard.shape for shard in table.shards]
    ('model/table', [(3, 3), (2, 3)])
    """
    partitioners.require_partitioner(partitioner, "partitioner")
    if isinstance(reuse, str) and reuse.lower() in ("auto", "auto_reuse"):
        reuse = "auto"
    elif reuse not in (None, True, False):
        raise ValueError(f"`reuse` is {reuse!r}. Use True, False or 'auto'.")
    outer = _scopes.innermost
    if not isinstance(name, VariableScope):
        name = dataclasses.replace(outer, name=outer._full_name(name))
    given = {"partitioner": partitioner, "initializer": initializer, "dtype": dtype}
    overrides = {key: value for key, value in given.items() if value is not None}
    _scopes.innermost = dataclasses.replace(name, reuse=reuse or name.reuse, **overrides)
    try:
        yield _scopes.innermost
    finally:
        _scopes.innermost = outer


def get_variable(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    initializer: Any = None,
    *,
    trainable: bool | None = None,
    partitioner: Any = None,
    synchronization: Any = "auto",
    aggregation: Any = "none",
) -> Variable:
    """Returns a new Variable in the current `variable_scope`, or the existing one if that reuses.

    Args:
        name: Its name within the scope. Each strategy has its own names.
        shape: Its shape, unless `initializer` is an array.
        dtype: Its dtype.
        initializer: What `Variable` takes as its initial value. By default Glorot uniform for
            floats, and zeros otherwise.
        trainable: As for `Variable`.
        partitioner: As for `Variable`.
        synchronization: As for `Variable`.
        aggregation: As for `Variable`.
    """
    scope = _scopes.innermost
    name = scope._full_name(name)
    named = current_owner()._named_variables
    shape = (shape,) if isinstance(shape, int) else shape
    if name in named:
        return _reused(named[name], scope, shape, dtype)
    if scope.reuse is True:
        raise ValueError(
            f"Variable {name!r} does not exist under this strategy, so it cannot be reused. Make "
            "it first in the same strategy's scope, or pass reuse='auto'."
        )
    dtype = scope.dtype if dtype is None else dtype
    initializer = scope.initializer if initializer is None else initializer
    if initializer is None:
        initializer = _default_initializer(name, shape, dtype)
    is_on_read = str(getattr(synchronization, "name", synchronization)).lower() == "on_read"
    if partitioner is None and not is_on_read:
        partitioner = scope.partitioner
    named[name] = Variable(
        initializer, trainable, name, dtype, synchronization, aggregation, shape, partitioner
    )
    return named[name]


def _reused(variable: Variable, scope: VariableScope, shape: Any, dtype: Any) -> Variable:
    if not scope.reuse:
        raise ValueError(
            f"Variable {variable.name!r} already exists. Pass reuse=True to `variable_scope` to "
            "share it, or choose another name."
        )
    if (shape is not None and tuple(shape) != variable.shape) or (
        dtype is not None and jnp.dtype(dtype) != variable.dtype
    ):
        raise ValueError(
            f"Variable {variable.name!r} has shape {variable.shape} and dtype {variable.dtype}, "
            f"but shape {shape} and dtype {dtype} were asked for. Leave them out to reuse it."
        )
    return variable


def _default_initializer(name: str, shape: Any, dtype: Any) -> Any:
    if shape is None:
        raise ValueError(f"The new Variable {name!r} needs a `shape` or an `initializer`.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        return jax.nn.initializers.zeros
    if len(shape) >= 2:
        return jax.nn.initializers.glorot_uniform()
    limit = (3 / max(*shape, 1, 1)) ** 0.5
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)
