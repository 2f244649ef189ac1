"""`load_safetensors` and `save_safetensors`: weights in the format of Hugging Face's models."""

import collections
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replicax.checkpoints import safetensors_files as files
from replicax.checkpoints.agreement import Agreement
from replicax.checkpoints.safetensors_files import FileArray
from replicax.checkpoints.safetensors_trees import KeyedTree, ReadRegion
from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.context import current
from replicax.core.mesh import outside_user_mesh
from replicax.variables.storage import Region
from replicax.variables.structure import dtype_kind

_Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None] | None
_Types: TypeAlias = Mapping[str, tuple[Shape, np.dtype]]

_FAULTS_TO_SHOW = 4


class SkippedKeys(dict[str, str]):
    """Why each key was skipped. `tree` is what a whole load would have returned."""

    tree: Any


@outside_user_mesh
def load_safetensors(
    path: str | os.PathLike[str],
    variable_or_tree: Any,
    *,
    rename: _Rename = None,
    partial: bool = False,
) -> Any:
    """Loads weights. Each array keeps its dtype and its sharding, and each host reads its shards.

    An array's key is its path, as in "layers.0.kernel". An array of stacked layers, such as
    "layers.kernel", may also be stored layer by layer. On several hosts, all must call it.

    Args:
        path: A file, or a folder with one file or with Hugging Face's index.
        variable_or_tree: A Variable, an NNX object or a pytree. Arrays may be the
            `jax.ShapeDtypeStruct`s that `strategy.place` gives, so that none is initialised.
        rename: A function or a dict from the file's keys to yours. None drops a key.
        partial: Skips the keys that are missing, extra or misshapen.

    Returns:
        What was passed, loaded in place. An immutable pytree, such as a tuple, comes back as a
        new one. With `partial`, a dict from each skipped key to the reason, whose `.tree` is that.

    Raises:
        ValueError: If a file is damaged, or a key does not fit. Nothing is changed.

    >>> import tempfile
    >>> folder, weights = tempfile.TemporaryDirectory(), rx.Variable({"w": jnp.zeros(2)})
    >>> rx.save_safetensors(folder.name, {"w": np.array([1, 2]), "b": np.ones(1)})
    >>> rx.load_safetensors(folder.name, weights, partial=True)
    {'b': 'is only in the file'}
    >>> weights.numpy()
    {'w': array([1., 2.], dtype=float32)}
    >>> folder.cleanup()
    """
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"`rename` must be a function or a dict of keys, but is {rename!r:.80}.")
    source, tree = files.local_path(path), _opened(variable_or_tree)
    types, skipped, changes = tree.types(), SkippedKeys(), []

    def prepare() -> list[str]:
        readers = _match(_renamed(files.list_arrays(source), rename), types, skipped)
        if skipped and not partial:
            raise ValueError(
                f"{source} does not fit: {_summary(skipped)}. Nothing was changed. Map the file's "
                "keys to yours with `rename=`, or skip these with `partial=True`."
            )
        for group in tree.groups:
            if any(each := [readers.get(key) for key in group.keys]):
                changes.append(group.load(each))
        return sorted(skipped)

    each_host = Agreement(tree.hosts, f"load {len(types)} arrays from safetensors").on_all(prepare)
    if any(keys != each_host[0] for keys in each_host):
        raise ValueError(f"The hosts would skip different keys of {source}. Give all one file.")
    for change in changes:
        change()
    skipped.tree = tree.updated()
    return skipped if partial else skipped.tree


@outside_user_mesh
def save_safetensors(
    path: str | os.PathLike[str], variable_or_tree: Any, *, unstack: str | Sequence[str] = ()
) -> None:
    """Writes weights to one file, holding one array at a time. It appears only once it is whole.

    On several hosts, all must call it, and the chief writes. The state of `nnx.Rngs` is left out.

    Args:
        path: The file. A folder, or a path with no suffix of letters, gets a "model.safetensors".
        variable_or_tree: A Variable, an NNX object or a pytree. Keys are as in "layers.0.kernel".
        unstack: Paths of stacked layers, to store layer by layer. With "model.layers", the array
            "model.layers.w" becomes "model.layers.0.w", "model.layers.1.w" and so on.
    """
    file, tree = files.local_path(path), _opened(variable_or_tree)
    # A model's name often has a version in it, as in "SmolLM2-1.7B", which is no suffix.
    if file.is_dir() or os.fspath(path).endswith("/") or not file.suffix[1:].isalpha():
        file /= files.SINGLE_FILE
    types = tree.types()
    # The widest dtypes come first, as in the package's own files, so that all are aligned.
    order = sorted(types, key=lambda key: -types[key][1].itemsize)
    prefixes = [unstack] if isinstance(unstack, str) else list(unstack)
    header = files.header_for(_unstacked({key: types[key] for key in order}, prefixes))
    agreement = Agreement(tree.hosts, f"save safetensors with the header {zlib.crc32(header):x}")
    sources = {k: x for group in tree.groups for k, x in zip(group.keys, group.sources())}

    def each_part() -> Iterator[np.ndarray]:
        for key in order:
            yield from sources[key]()

    def write() -> None:
        parts = each_part()
        try:
            if tree.hosts.index == 0:
                files.write_file(file, header, parts)
        except OSError:
            if tree.hosts.count > 1:  # The other hosts wait for us in each gather.
                collections.deque(parts, maxlen=0)
            raise
        collections.deque(parts, maxlen=0)

    agreement.on_all(write)


def _opened(variable_or_tree: Any) -> KeyedTree:
    if current.trace_state is not None:
        raise RuntimeError("A safetensors file is used inside a step. Do that outside.")
    return KeyedTree(variable_or_tree)


def _renamed(stored: Mapping[str, FileArray], rename: _Rename) -> dict[str, FileArray]:
    origins: dict[str, str] = {}
    for key in stored:
        new = rename(key) if callable(rename) else (rename or {}).get(key, key)
        if not isinstance(new, str | None):
            raise TypeError(f"`rename` gives {new!r:.60} for {key!r}. Give a key, or None.")
        if new is not None and origins.setdefault(new, key) != key:
            raise ValueError(
                f"`rename` maps both {origins[new]!r} and {key!r} to {new!r}. Map one to None."
            )
    return {new: stored[key] for new, key in origins.items()}


def _match(
    stored: Mapping[str, FileArray], types: _Types, skipped: dict[str, str]
) -> dict[str, ReadRegion]:
    """A reader for each of our keys that fits. All other keys go into `skipped`."""
    stacks, unused = _stacks(set(stored) - set(types)), set(stored)
    readers: dict[str, ReadRegion] = {}
    for key, (shape, dtype) in types.items():
        names = [key] if key in stored else stacks.get(key, [])
        unused.difference_update(names)
        parts = [stored[name] for name in names]
        shapes = {part.shape if key in stored else (len(parts), *part.shape) for part in parts}
        if not parts:
            skipped[key] = "is missing from the file"
        elif shapes != {shape}:
            skipped[key] = f"has the shape {min(shapes - {shape})} in the file and {shape} here"
        elif lossy := [part.dtype for part in parts if dtype_kind(part.dtype) > dtype_kind(dtype)]:
            skipped[key] = f"has the dtype {lossy[0]} in the file, which {dtype} cannot hold"
        else:
            readers[key] = functools.partial(_read, key, parts, key not in stored, dtype)
    skipped.update(dict.fromkeys(sorted(unused), "is only in the file"))
    return readers


def _stacks(keys: set[str]) -> dict[str, list[str]]:
    """For a key such as "layers.w", the keys "layers.0.w", "layers.1.w" and so on, in order."""
    found: dict[tuple[str, int], dict[int, str]] = collections.defaultdict(dict)
    for key in sorted(keys):
        names = key.split(".")
        for at, name in enumerate(names):
            if name.isdecimal():
                found[".".join(names[:at] + names[at + 1 :]), at][int(name)] = key
    # Where two numbers could count the layers, as in "h.0.mlp.0.w", it is the earlier one.
    return {
        stacked: [layers[i] for i in range(len(layers))]
        for (stacked, _), layers in sorted(found.items(), reverse=True)
        if max(layers) == len(layers) - 1
    }


def _read(
    key: str, parts: Sequence[FileArray], is_stack: bool, dtype: np.dtype, region: Region
) -> np.ndarray:
    values = np.empty([span.stop - span.start for span in region], dtype)
    targets = [values[i, ...] for i in range(len(values))] if is_stack else [values]
    for target, part in zip(targets, parts[region[0]] if is_stack else parts):
        for at, view in part.views(region[1:] if is_stack else region):
            may_wrap = view.dtype != dtype and view.dtype.kind in "iu" and dtype.kind in "iu"
            target[at] = arrays.as_array(view, repr(key), dtype) if may_wrap else view
    return values


def _summary(skipped: Mapping[str, str]) -> str:
    """A few keys with each kind of fault."""
    kinds = collections.defaultdict(list)
    for key, reason in skipped.items():
        kinds[reason.split()[1]].append(f"{key!r} {reason}")
    shown = [fault for faults in kinds.values() for fault in faults[:_FAULTS_TO_SHOW]]
    more = len(skipped) - len(shown)
    return "; ".join(shown) + (f"; and {more} more" if more else "")


def _unstacked(types: _Types, prefixes: Sequence[str]) -> _Types:
    """The layers of a stack lie one after another, so only the keys and shapes change."""
    found, unused = [], set(prefixes)
    for key, (shape, dtype) in types.items():
        prefix = next((p for p in prefixes if f"{key}.".startswith(f"{p}.") and shape), None)
        if prefix is None:
            found.append((key, (shape, dtype)))
            continue
        unused.discard(prefix)
        rest = key.removeprefix(prefix)
        found += [(f"{prefix}.{i}{rest}", (shape[1:], dtype)) for i in range(shape[0])]
    if unused or len(dict(found)) < len(found):
        raise ValueError(
            f"`unstack` is {sorted(unused) or prefixes}, which starts no key, or gives two arrays "
            f"one key. Give the start of keys such as {list(types)[:3]}."
        )
    return dict(found)
