"""The replicas that take part in a collective together."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replicax.core.mesh import AxisName, MeshAxis, ReplicaMesh
from replicax.jaxprs import markers


@dataclasses.dataclass(frozen=True)
class Group:
    """`size` replicas, `stride` apart, out of the `total` along a named axis."""

    axis_name: AxisName
    total: int
    size: int
    stride: int = 1

    @classmethod
    def of(cls, replicas: ReplicaMesh, size: int | None = None) -> "Group":
        """All replicas, or each run of `size` consecutive ones."""
        return cls(replicas.axis_name, replicas.size, size or replicas.size)

    @classmethod
    def along(cls, replicas: ReplicaMesh, axis: MeshAxis) -> "Group":
        """The replicas that differ only in their position on a sub-axis."""
        return cls(replicas.axis_name, replicas.size, axis.size, axis.stride)

    @property
    def members(self) -> list[list[int]] | None:
        """The `axis_index_groups` of a `lax` collective."""
        if self.size == self.total:
            return None
        firsts = [i for i in range(self.total) if i // self.stride % self.size == 0]
        return [list(range(i, i + self.size * self.stride, self.stride)) for i in firsts]

    def rank(self) -> jax.Array:
        """This replica's position in its group."""
        if self.size == 1:
            return jnp.zeros((), jnp.int32)
        index = lax.axis_index(self.axis_name)
        return index if self.size == self.total else index // self.stride % self.size

    def call(self, collective: Callable[..., jax.Array], x: jax.Array, **options: Any) -> jax.Array:
        """Applies a `lax` collective within the group."""
        if not isinstance(x, jax.core.Tracer):
            # JAX would fold a constant as if every replica held the same one.
            (x,) = markers.mark([x], markers.Note.TRACED)
        return collective(x, self.axis_name, axis_index_groups=self.members, **options)
