"""Keeps a Variable's many small arrays in a few buffers between steps.

A call costs microseconds for each buffer on each device, which for a deep model of small layers
is as much as its arithmetic.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replicax.collectives import packing
from replicax.core import jax_compat
from replicax.core.arrays import Shape
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh, own_copy
from replicax.variables.layout import Layout

# Fewer arrays than this gain too little to pay for compiling the moves in and out of a pack.
SMALLEST_PACK = 8


def default_packs(layouts: Sequence[Layout]) -> list[list[int]]:
    """The same groups, in the same order, as those in which the arrays' gradients are summed."""
    return packing.buckets_of((i, x) for i, x in enumerate(layouts) if can_pack(x))


def can_pack(layout: Layout) -> bool:
    return not layout.spec and not layout.per_replica and jnp.issubdtype(layout.dtype, jnp.floating)


class Packing:
    """Which of a storage's arrays share a buffer. The buffers are the packs, and then the rest."""

    def __init__(
        self, layouts: Sequence[Layout], packs: Sequence[Sequence[int]], replicas: ReplicaMesh
    ) -> None:
        self.replicas, self._packs = replicas, packs
        self._shapes = tuple(tuple(layouts[i].shape for i in pack) for pack in packs)
        self._packed = [i for pack in packs for i in pack]
        self._loose = sorted(set(range(len(layouts))) - set(self._packed))
        vectors = [
            Layout((sum(map(math.prod, shapes)),), layouts[pack[0]].dtype)
            for pack, shapes in zip(packs, self._shapes)
        ]
        self.layouts = (*vectors, *(layouts[i] for i in self._loose))

    @classmethod
    def of(cls, layouts: Sequence[Layout], replicas: ReplicaMesh) -> "Packing | None":
        """Packs arrays that are whole on each device. None where it would not pay."""
        if len(layouts) < SMALLEST_PACK:
            return None
        asked = collections.defaultdict(list)
        for i, layout in reversed(list(enumerate(layouts))):
            if layout.pack is not None and can_pack(layout):
                asked[layout.pack, layout.dtype].append(i)
        packs = [p for p in asked.values() or default_packs(layouts) if len(p) >= SMALLEST_PACK]
        return cls(layouts, packs, replicas) if packs else None

    def to_buffers(self, arrays: Sequence[Any], pack: Callable[..., Any] = packing.pack) -> Any:
        """Inside a trace."""
        return [pack(members) for members in self._members(arrays)] + self._rest(arrays)

    def to_arrays(self, buffers: Sequence[Any], unpack: Callable[..., Any] = packing.unpack) -> Any:
        """Inside a trace."""
        members = [x for each in map(unpack, buffers, self._shapes) for x in each]
        return self._in_order(members, buffers)

    def _members(self, arrays: Sequence[Any]) -> list[list[Any]]:
        return [[arrays[i] for i in pack] for pack in self._packs]

    def _rest(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[i] for i in self._loose]

    def _in_order(self, members: Sequence[Any], buffers: Sequence[Any]) -> list[Any]:
        by_index = dict(zip(self._packed + self._loose, [*members, *buffers[len(self._packs) :]]))
        return [by_index[i] for i in range(len(by_index))]

    def packed(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """`to_buffers` outside a trace. It needs no other host."""
        return pack_now(self._members(arrays), self.replicas) + self._rest(arrays)

    def unpacked(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        """`to_arrays` outside a trace. It needs no other host."""
        packs = buffers[: len(self._packs)]
        replicas = self.replicas
        if can_run_no_program(replicas):
            pairs = zip(packs, self._shapes)
            members = [x for pack, shapes in pairs for x in copied_out(pack, 0, shapes, replicas)]
        else:
            members = on_this_host(replicas, _unpack_each, packs, self._shapes, replicas.platform)
        return self._in_order(members, buffers)


def pack_now(members: Sequence[Sequence[Any]], replicas: ReplicaMesh) -> list[jax.Array]:
    """One mirrored pack for each list of mirrored arrays. It needs no other host."""
    if not are_in_host_memory((x for each in members for x in each), replicas):
        return on_this_host(replicas, _pack_each, members)
    # To compile a program of so many arguments takes far longer than to copy them with NumPy.
    return _mirrored(list(map(_joined, members)), replicas)


def are_in_host_memory(arrays: Iterable[Any], replicas: ReplicaMesh) -> bool:
    """Whether NumPy can read them with no transfer and no wait."""
    on_devices: list[Any] = [x for x in arrays if isinstance(x, jax.Array)]
    return replicas.platform == "cpu" and all(x.is_ready() for x in on_devices)


def can_run_no_program(replicas: ReplicaMesh) -> bool:
    """A program that a callback starts waits for the step, which waits for the callback."""
    return replicas.platform == "cpu" and jax_compat.is_in_callback()


def copied_out(
    pack: jax.Array, start: int, shapes: Sequence[Shape], replicas: ReplicaMesh
) -> list[jax.Array]:
    """The arrays that lie in a pack from `start` on, by way of NumPy."""
    vector = np.asarray(own_copy(pack))[start:]
    pairs = zip(packing.starts_of(shapes), shapes)
    return _mirrored([vector[i : i + math.prod(x)].reshape(x).copy() for i, x in pairs], replicas)


def copied_in(
    pack: jax.Array, runs: Iterable[tuple[int, Sequence[jax.Array]]], replicas: ReplicaMesh
) -> jax.Array:
    """A copy of a pack with each run of arrays at its start, by way of NumPy."""
    vector = np.array(own_copy(pack))
    for start, arrays in runs:
        run = _joined(arrays)
        vector[start : start + run.size] = run
    return _mirrored([vector], replicas)[0]


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(own_copy(x)) for x in arrays], None)


@outside_user_mesh
def _mirrored(arrays: Sequence[np.ndarray], replicas: ReplicaMesh) -> list[jax.Array]:
    # A float64 Variable may be used outside the `enable_x64` block in which it was made.
    with jax.core.eval_context(), jax.enable_x64(True):
        return [replicas.place(x, replicas.replicated) for x in arrays]


def on_this_host(
    replicas: ReplicaMesh, fn: Callable[..., Any], inputs: Any, *static: Any
) -> list[jax.Array]:
    """`fn(inputs, *static)`, compiled, from and to mirrored arrays. It needs no other host."""
    everywhere = replicas.replicated
    local, compiled = _compiled_for_this_host(replicas, fn, len(static))
    with jax.core.eval_context(), jax.transfer_guard_host_to_device("allow"):  # For offsets.
        if local is everywhere:
            return compiled(inputs, *static)
        return _seen_on(everywhere, compiled(_seen_on(local, inputs), *static))


@cached_per_mesh
def _compiled_for_this_host(
    replicas: ReplicaMesh, fn: Callable[..., list[jax.Array]], num_static: int
) -> tuple[NamedSharding, Callable[..., list[jax.Array]]]:
    local = replicas.replicated
    if not local.is_fully_addressable:
        # `Mesh.local_mesh` fails where the hosts' devices interleave, as on most TPU pods.
        devices = [d for d in replicas.mesh.devices.flat if d in local.addressable_devices]
        local = NamedSharding(Mesh(np.array(devices), ("local",)), PartitionSpec())
    compiled = jax.jit(fn, static_argnums=range(1, num_static + 1), out_shardings=local)
    return local, outside_user_mesh(compiled)


def _pack_each(members: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    return list(map(packing.pack, members))


def _unpack_each(
    packs: Sequence[jax.Array], shapes: Sequence[Sequence[Shape]], platform: str
) -> list[jax.Array]:
    return [
        packing.member(pack, start, shape, platform)
        for pack, each in zip(packs, shapes)
        for start, shape in zip(packing.starts_of(each), each)
    ]


def _seen_on(sharding: NamedSharding, tree: Any) -> Any:
    def relabel(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        copies = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, copies)

    return jax.tree.map(relabel, tree)
