"""Keeps apart which shapes an uneven batch has and which replica has which.

A program is compiled for the former, and takes the latter as an argument. So batches in length
buckets do not compile again each time that the buckets fall on other replicas.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays, jax_compat
from replicax.core.arrays import Shape
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.values import ReplicaSpec

_T = TypeVar("_T")
_ASSIGNMENTS_KEPT = 256  # On the devices.


class ShapeSet(NamedTuple):
    """The type of an uneven PerReplica without its assignment: one shape for each class."""

    replicas: ReplicaMesh
    by_class: tuple[Shape, ...]
    dtype: Any

    def __str__(self) -> str:
        return " | ".join(arrays.describe(shape, self.dtype) for shape in self.by_class)


class ShapeAssignment:
    """The shape class of each replica. Replicas of one class have the same shapes."""

    def __init__(self, of_replica: Sequence[int]) -> None:
        self.of_replica = tuple(of_replica)

    @property
    def array(self) -> Any:
        """`of_replica`, as a program takes it."""
        return np.array(self.of_replica, np.int32)

    def array_on(self, replicas: ReplicaMesh) -> Any:
        """`array`, already on the devices if the call is a real one."""
        return _placer(replicas)(self.of_replica) if jax_compat.is_eager() else self.array

    def fix(self) -> None:
        """Notes that what is being traced is right for this assignment only."""

    def on_replicas(self, by_class: Sequence[_T]) -> tuple[_T, ...]:
        """Each replica's entry."""
        if len(set(by_class)) > 1:
            self.fix()
        return tuple(by_class[number] for number in self.of_replica)

    def spec(self, shapes: ShapeSet) -> ReplicaSpec:
        return ReplicaSpec.of(shapes.replicas, self.on_replicas(shapes.by_class), shapes.dtype)


@cached_per_mesh
def _placer(replicas: ReplicaMesh) -> Callable[[tuple[int, ...]], jax.Array]:
    def place(of_replica: tuple[int, ...]) -> jax.Array:
        return replicas.place(np.array(of_replica, np.int32), replicas.replicated)

    return functools.lru_cache(_ASSIGNMENTS_KEPT)(outside_user_mesh(place))


class TracedAssignment(ShapeAssignment):
    """An argument of the program that is being traced. `of_replica` is that of the first call."""

    is_fixed = False
    may_be_read = True  # Whether the library's code in a step may close over `tracer`.
    is_read = False
    tracer: Any = None

    @contextlib.contextmanager
    def traced_as(self, tracer: Any) -> Iterator[None]:
        """This object outlives the trace, and the tracer must not."""
        self.tracer = tracer
        try:
            yield
        finally:
            self.tracer = None

    @property
    def array(self) -> Any:
        return self.tracer

    def fix(self) -> None:
        self.is_fixed = True

    def spec(self, shapes: ShapeSet) -> ReplicaSpec:
        is_even = len(set(shapes.by_class)) == 1
        return super().spec(shapes) if is_even else TracedSpec(shapes, self)


class _RenumberedAssignment(ShapeAssignment):
    """A traced assignment as some of its values see it. For them, several classes may be one."""

    def __init__(self, outer: TracedAssignment, of_outer_class: Sequence[int]) -> None:
        super().__init__([of_outer_class[number] for number in outer.of_replica])
        self._outer, self._of_outer_class = outer, of_outer_class

    @property
    def array(self) -> Any:
        return jnp.asarray(self._of_outer_class, np.int32)[self._outer.array]

    def fix(self) -> None:
        self._outer.fix()

    def spec(self, shapes: ShapeSet) -> ReplicaSpec:
        by_class = tuple(shapes.by_class[number] for number in self._of_outer_class)
        return self._outer.spec(shapes._replace(by_class=by_class))


class TracedSpec(ReplicaSpec):
    """The spec of an uneven value in a trace. To ask for its `shapes` fixes the assignment."""

    __slots__ = ("assignment", "shape_set")

    def __init__(self, shape_set: ShapeSet, assignment: TracedAssignment) -> None:
        self.shape_set, self.assignment = shape_set, assignment
        self.replicas, by_class, self.dtype = shape_set
        self.padded_shape = arrays.bounding_shape(by_class)
        self.is_even = False
        self.programs = {}

    @property
    def shapes(self) -> tuple[Shape, ...]:  # type: ignore[override]
        return self.assignment.on_replicas(self.shape_set.by_class)


def classify(specs: Sequence[ReplicaSpec]) -> tuple[list[ShapeSet], ShapeAssignment]:
    """Sorts the replicas into classes by these uneven values' shapes, the largest first."""
    traced = [spec for spec in specs if isinstance(spec, TracedSpec)]
    is_traced = len(traced) == len(specs) and len({spec.assignment for spec in traced}) == 1
    columns = [x.shape_set.by_class for x in traced] if is_traced else [x.shapes for x in specs]
    rows = list(zip(*columns))
    classes = sorted(set(rows), key=lambda row: (sum(map(math.prod, row)), row), reverse=True)
    numbers = list(map({row: i for i, row in enumerate(classes)}.__getitem__, rows))
    sets = [ShapeSet(x.replicas, by_class, x.dtype) for x, by_class in zip(specs, zip(*classes))]
    if is_traced:
        return sets, _RenumberedAssignment(traced[0].assignment, numbers)
    return sets, ShapeAssignment(numbers)
