"""Lists the collectives of a compiled program, or of a traced one that could not be compiled."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.explanation.hlo import HloModule, Instruction
from replicax.explanation.report import Collective

_KINDS = {"psum": "all-reduce", "pmax": "all-reduce", "pmin": "all-reduce", "ppermute": "permute"}
_OPCODES = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-\w+)(-start)?"
)


def compiled_collectives(module: HloModule, replicas: ReplicaMesh) -> tuple[Collective, ...]:
    """What the compiler has made, largest total first. Equal ones from one line are counted up."""
    counts: collections.Counter[Collective] = collections.Counter()
    chains = set()
    for each, count, caller in module.executions():
        if not (opcode := _OPCODES.fullmatch(each.opcode)):
            continue
        # A TPU overlaps a collective with several fusions, and each of those has a copy of it.
        if chain := each.find(r'chain_id="(\d+)"'):
            if (caller, chain, each.opcode) in chains:
                continue
            chains.add((caller, chain, each.opcode))
        kind, (size, axes) = opcode[1].removeprefix("collective-"), _group_of(each, replicas)
        types = [x for operand in each.operands for x in operand.types]
        if kind == "all-gather":
            types = each.types[-len(types) :]
        types = types[:1] if kind.startswith("ragged") else types
        name = str(max(types, key=lambda x: x.bytes)) + f" +{len(types) - 1}" * (len(types) > 1)
        if size > 1 and count:
            total = sum(x.bytes for x in types)
            counts[Collective(kind, name, total, 0, size, module.source_of(each), axes)] += count
    return _largest_first([dataclasses.replace(c, count=n) for c, n in counts.items()])


def _largest_first(found: Sequence[Collective]) -> tuple[Collective, ...]:
    return tuple(sorted(found, key=lambda collective: -collective.bytes * collective.count))


def _group_of(collective: Instruction, replicas: ReplicaMesh) -> tuple[int, tuple[str, ...]]:
    """The number of devices that exchange data, and the mesh axes along which they lie."""
    mesh = replicas.mesh
    pairs = collective.numbers(r"source_target_pairs=\{(.*?\})\}")
    groups = np.reshape(pairs, (-1, 2)) if pairs else _first_group(collective, mesh.size)[None]
    places = np.unravel_index(groups, mesh.devices.shape)
    axes = tuple(name for name, at in zip(mesh.axis_names, places) if np.ptp(at, axis=1).any())
    return math.prod(mesh.shape[axis] for axis in axes) if pairs else groups.size, axes


def _first_group(collective: Instruction, num_devices: int) -> np.ndarray:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh of its own."""
    if listed := collective.numbers(r"replica_groups=\{\{([\d,]+)\}"):
        return np.array(listed)
    if size := collective.numbers(r"replica_groups=\[([\d,]+)\]<="):
        return _transposed_range(collective.find(r"\]<=(\S+)") or "")[: size[-1]]
    found = re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", collective.text)
    if found is None:
        return np.arange(num_devices)
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", found[1])}
    order = np.arange(num_devices)
    if "[" in found[2]:
        order = _transposed_range(found[2])
    elif ids := re.findall(r"\d+", found[2]):
        order = np.array(ids, int)
    along: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(1, int))
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", found[3]):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        along[name] = np.add.outer(along[name], np.arange(length) * stride).ravel()
    return order.reshape(list(sizes.values()))[np.ix_(*(along[name] for name in sizes))].ravel()


def _transposed_range(text: str) -> np.ndarray:
    """The numbers that a text such as "[4,2]T(1,0)" stands for."""
    shape, order = ([int(n) for n in re.findall(r"\d+", part)] for part in text.partition("T")[::2])
    return (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(order or list(range(len(shape))))
        .ravel()
    )


def collectives_of(closed: jax_compat.AnyJaxpr, replicas: ReplicaMesh) -> tuple[Collective, ...]:
    """The step's own, if their results are used."""
    used, _ = jax_compat.without_dead_code(closed, optional_inputs=0)
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for eqn, calls in _calls(used, 1):
        if not jaxprs.is_collective(eqn, replicas.axes):
            continue
        kind = _KINDS.get(eqn.primitive.name, eqn.primitive.name.replace("_", "-"))
        groups = eqn.params.get("axis_index_groups")
        ways = math.prod(replicas.mesh.shape.get(axis, 1) for axis in jaxprs.named_axes(eqn))
        source = os.path.basename(jax_compat.source_line(eqn))
        for pair in zip(eqn.invars, eqn.outvars):
            aval = max(map(jaxprs.type_of, pair), key=lambda aval: aval.size)
            counts[
                kind, aval, len(groups[0]) if groups else ways, source, jaxprs.named_axes(eqn)
            ] += calls
    found = [
        Collective(
            kind, arrays.describe(x.shape, x.dtype), x.size * x.dtype.itemsize, n, size, line, axes
        )
        for (kind, x, size, line, axes), n in counts.items()
    ]
    return _largest_first(found)


def _calls(closed: jax_compat.AnyJaxpr, times: int) -> Iterator[tuple[jex.JaxprEqn, int]]:
    """Each equation, with the number of times that the scans around it run it."""
    for eqn in jax_compat.open_jaxpr(closed)[0].eqns:
        yield eqn, times
        passes = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs.nested_jaxprs(eqn):
            yield from _calls(body, times * passes)
