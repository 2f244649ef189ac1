"""Leaves of a batch that JAX cannot hold, such as file names, and what a step sees of them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np

from replicax.core.mesh import ReplicaMesh

HostRows: TypeAlias = list[Any] | np.ndarray


class HostColumn:
    """Strings or other objects, one for each row, which stay on the host.

    `rows_by_replica` has all replicas of a global batch, and otherwise those of this host.
    """

    __slots__ = ("replicas", "rows_by_replica")

    def __init__(self, replicas: ReplicaMesh, rows_by_replica: Mapping[int, HostRows]) -> None:
        self.replicas, self.rows_by_replica = replicas, rows_by_replica

    @property
    def values(self) -> tuple[HostRows, ...]:
        """The rows of each replica in this process."""
        return tuple(self.rows_by_replica[i] for i in self.replicas.local_devices)

    @property
    def is_complete(self) -> bool:
        return len(self.rows_by_replica) == self.replicas.size

    def joined(self) -> HostRows:
        """All rows in order, as the kind of container that the source gave."""
        if not self.is_complete:
            raise ValueError(
                "Other hosts hold some rows of this column. Use `strategy.gather(column, axis=0)` "
                "for all, or `strategy.local_results(column)` for this host's."
            )
        parts = [self.rows_by_replica[i] for i in range(self.replicas.size)]
        parts = [part for part in parts if len(part)] or parts[:1]
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts)
        return list(itertools.chain.from_iterable(parts))

    def __len__(self) -> int:
        return len(self.joined())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.joined())

    def __getitem__(self, index: Any) -> Any:
        return self.joined()[index]

    def __repr__(self) -> str:
        return f"HostColumn({[len(rows) for rows in self.values]} rows on this host's replicas)"


class StackedColumn(HostColumn):
    """A column that `run_steps` returns. Each replica has its rows of each step."""

    __slots__ = ("steps",)

    def __init__(self, steps: Sequence[HostColumn]) -> None:
        stacks = {i: [step.rows_by_replica[i] for step in steps] for i in steps[0].rows_by_replica}
        super().__init__(steps[0].replicas, stacks)
        self.steps = steps


class CommonName(str):
    """The name that all replicas' own batches have in one step.

    A step can branch on it. Gathered, it is one entry for each batch, as differing names are.
    """

    column: HostColumn

    @classmethod
    def of(cls, name: str, column: HostColumn) -> "CommonName":
        made = cls(name)
        made.column = column
        return made

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


@jax.tree_util.register_pytree_node_class
class ColumnStandIn:
    """What a traced function gets for a `HostColumn`. It has no leaves, so JAX passes it by."""

    __slots__ = ("leaf_number", "path")

    def __init__(self, leaf_number: int, path: str) -> None:
        self.leaf_number, self.path = leaf_number, path

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[int, str]]:
        return (), (self.leaf_number, self.path)

    @classmethod
    def tree_unflatten(cls, place: tuple[int, str], _: Sequence[Any]) -> "ColumnStandIn":
        return cls(*place)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"The argument {self.path} holds strings or other objects, which stay on the host. A "
            "compiled step can ignore them or return them as they are, but not read them. Convert "
            "them to arrays in the source (a list of dicts to one dict of arrays), or `gather` "
            "them from the batch outside the step."
        )

    __len__ = __iter__ = __getitem__ = __contains__ = __bool__ = __eq__ = __array__ = refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<the host column {self.path}>"
