"""Variables that are found by name, as in TensorFlow 1."""

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from replicax.core import arrays
from replicax.core.enums import VariableSynchronization
from replicax.variables import partitioners
from replicax.variables.owner import current_owner
from replicax.variables.partitioners import Partitioner, PathPartitioner
from replicax.variables.variable import Variable


class ReuseMode(enum.StrEnum):
    """As `reuse` of `variable_scope`: a Variable is reused if it exists, and made if not."""

    AUTO_REUSE = "auto"


AUTO_REUSE = ReuseMode.AUTO_REUSE
"""As `reuse` of `variable_scope`, the same as `"auto"`."""


class NamedVariable(NamedTuple):
    """A Variable with what was asked for, which a second `get_variable` may repeat."""

    variable: Variable
    dtype: Any  # The Variable has 32 bits where this has 64, unless x64 is enabled.
    partitioner: partitioners.AnyPartitioner | None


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

    def set_partitioner(self, partitioner: Partitioner | None) -> None:
        """Sets the default partitioner for the rest of this scope."""
        partitioners.require_partitioner(partitioner, "partitioner")
        self.partitioner = partitioner

    def _full_name(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise ValueError(f"A name must be a string that is not empty, but is {name!r}.")
        return f"{self.name}/{name}" if self.name else name


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.innermost = VariableScope()


_scopes = _Scopes()


def get_variable_scope() -> VariableScope:
    """Returns this thread's innermost `variable_scope`. Outside all, it is one with no name.

    >>> with rx.variable_scope("outer"), rx.variable_scope("inner"):
    ...     rx.get_variable_scope().name
    'outer/inner'
    """
    return _scopes.innermost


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
        reuse: With True, Variables must exist already. With `AUTO_REUSE` or `"auto"` they are
            made if they do not.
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
        reuse = AUTO_REUSE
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
    owner = current_owner()
    named = owner._named_variables
    shape = (shape,) if isinstance(shape, int) else shape
    is_on_read = str(getattr(synchronization, "name", synchronization)).lower() == "on_read"
    if partitioner is None and not is_on_read:
        partitioner = scope.partitioner
    if name in named:
        return _reused(named[name], scope, shape, dtype, partitioner)
    if scope.reuse is True:
        raise ValueError(
            f"Variable {name!r} does not exist under this strategy, so it cannot be reused. Make "
            "it first in the same strategy's scope, or pass reuse='auto'."
        )
    dtype = scope.dtype if dtype is None else dtype
    initializer = scope.initializer if initializer is None else initializer
    if initializer is None:
        initializer = _default_initializer(name, shape, dtype)
    variable = Variable(
        initializer, trainable, name, dtype, synchronization, aggregation, shape, partitioner
    )
    asked = getattr(initializer, "dtype", None) if dtype is None else dtype
    named[name] = NamedVariable(variable, asked, partitioner or owner._variable_partitioner)
    return variable


def _reused(
    found: NamedVariable,
    scope: VariableScope,
    shape: Sequence[int] | None,
    dtype: Any,
    partitioner: Partitioner | None,
) -> Variable:
    variable = found.variable
    if not scope.reuse:
        raise ValueError(
            f"Variable {variable.name!r} already exists. Pass reuse=True to `variable_scope` to "
            "share it, or choose another name."
        )
    dtypes = [variable.dtype, *([] if found.dtype is None else [arrays.as_dtype(found.dtype)])]
    if (shape is not None and tuple(shape) != variable.shape) or (
        dtype is not None and arrays.as_dtype(dtype) not in dtypes
    ):
        raise ValueError(
            f"Variable {variable.name!r} has shape {variable.shape} and dtype {variable.dtype}, "
            f"but shape {shape} and dtype {dtype} were asked for. Leave them out to reuse it."
        )
    if partitioner is not None and partitioner is not found.partitioner:
        _require_same_shards(found, partitioner)
    return variable


def _require_same_shards(found: NamedVariable, partitioner: Partitioner) -> None:
    variable = found.variable
    both: tuple[Any, Any] = found.partitioner, partitioner
    partitioners.require_partitioner(partitioner, "partitioner")
    # Rules give no counts, and a sync-on-read Variable takes no partitioner from its scope.
    is_on_read = variable.synchronization is VariableSynchronization.ON_READ
    if is_on_read or any(isinstance(each, PathPartitioner) for each in both):
        return
    replicas = current_owner()._variable_replicas
    for layout in variable._storage.layouts:
        had, wanted = (
            partitioners.shard_counts(
                each, layout.shape, layout.dtype, replicas.size if replicas else 1
            )
            or (1,) * len(layout.shape)
            for each in both
        )
        if had != wanted:
            raise ValueError(
                f"Variable {variable.name!r} has the shard counts {list(had)}, but the partitioner "
                f"now gives {list(wanted)}. Reuse it with the same partitioner, or with none."
            )


def _default_initializer(name: str, shape: Any, dtype: Any) -> Any:
    if shape is None:
        raise ValueError(f"The new Variable {name!r} needs a `shape` or an `initializer`.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        return jax.nn.initializers.zeros
    if len(shape) >= 2:
        return jax.nn.initializers.glorot_uniform()
    limit = (3 / max(*shape, 1, 1)) ** 0.5
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)
