"""What a checkpoint holds of each item: the arrays of its Variables, or an iterator's state."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax

from replicax.core import arrays
from replicax.core.enums import VariableAggregation
from replicax.inputs.dataset import DistributedDataset
from replicax.inputs.iterator import DistributedIterator
from replicax.inputs.plain import from_plain, to_plain
from replicax.variables.variable import Stateful, Variable, is_stateful

# The item's name, then the keys down to one array. An int is a place in a list or tuple.
ArrayPath: TypeAlias = tuple[str | int, ...]


def array_name(path: ArrayPath) -> str:
    """Orbax's name for an array, which is also that of its folder."""
    return ".".join(map(str, path))


def _keys(path: Iterable[Any]) -> ArrayPath:
    return tuple(
        key.idx
        if isinstance(key, jax.tree_util.SequenceKey)
        else jax.tree_util.keystr((key,), simple=True)
        for key in path
    )


class ArraysItem:
    """A Variable, an Optimizer, a KeyStream, or a pytree of them."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.variables = [
            (variable, [path + _keys(inner) for inner in variable._structure.paths])
            for path, variable in self._find((name,), value)
        ]
        for variable, _ in self.variables:
            has_copies = any(layout.per_replica for layout in variable._storage.layouts)
            if has_copies and variable.aggregation is VariableAggregation.NONE:
                raise ValueError(
                    f"Item {name!r} has a value on each replica and no aggregation, so there is "
                    "no single value to save. Give the Variable an `aggregation`."
                )

    def _find(self, path: ArrayPath, value: Any) -> Iterator[tuple[ArrayPath, Variable]]:
        leaves, _ = jax.tree.flatten_with_path(value, is_stateful)
        for keys, leaf in leaves:
            if isinstance(leaf, Variable):
                yield path + _keys(keys), leaf
            elif isinstance(leaf, Stateful):
                yield from self._find(path + _keys(keys), leaf.state_variables())
            else:
                fix = "Put other values in an `rx.Variable`, or give the class `state_variables()`."
                if isinstance(leaf, DistributedDataset):
                    fix = "Pass `iter(dataset)`, and take the batches from that iterator."
                raise TypeError(
                    f"Item {self.name!r}{jax.tree_util.keystr(keys)} is a {type(leaf).__name__}, "
                    "but a checkpoint holds Variables, Optimizers, KeyStreams, and iterators with "
                    f"`get_state` and `set_state`. {fix}"
                )

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Each array's dtype and logical shape, by its name."""
        return {
            array_name(path): arrays.describe(layout.shape, layout.dtype)
            for variable, paths in self.variables
            for path, layout in zip(paths, variable._storage.layouts)
        }

    def check_fit(self, entry: Mapping[str, Any]) -> None:
        """Requires the arrays that the checkpoint lists for this item."""
        if (saved := entry.get("arrays")) is None:
            raise ValueError("it was saved as an iterator, but is now a Variable.")
        differences = [
            f"{name} is {saved.get(name, 'missing')} in the checkpoint and "
            f"{self.types.get(name, 'missing')} here"
            for name in saved | self.types
            if saved.get(name) != self.types.get(name)
        ]
        if differences:
            more = f", and {len(differences) - 5} more differ" * (len(differences) > 5)
            raise ValueError(
                f"{'; '.join(differences[:5])}{more}. Make the item as it was when it was saved, "
                "or leave it out with `restore(items=[...])`."
            )


class IteratorItem:
    """A distributed iterator, or any other object with `get_state` and `set_state`."""

    def __init__(self, name: str, iterator: Any) -> None:
        self.name, self.iterator = name, iterator
        is_distributed = isinstance(iterator, DistributedIterator)
        self.is_per_host = not is_distributed or iterator._owner is not None

    def state(self) -> Any:
        """This host's state, as it reads back from JSON."""
        state = to_plain(self.iterator.get_state())
        try:
            return json.loads(json.dumps(state))
        except TypeError as error:
            raise TypeError(
                f"The state of item {self.name!r} cannot be saved without pickling: {error}. Let "
                "`get_state` return dicts, lists, tuples, strings, bytes, numbers or arrays."
            ) from None

    def own_state(self, entry: Mapping[str, Any], host: int, hosts: int) -> Any:
        """The state for this host among those that the checkpoint has."""
        if (states := entry.get("states")) is None:
            raise ValueError("it was saved as a Variable, but is now an iterator.")
        if len(states) != hosts and entry["per_host"]:
            raise ValueError(
                f"it holds each host's own place in its data, for a host count of {len(states)}, "
                f"but this job's is {hosts}. To go on without it, start the data afresh and "
                "restore only the other items: `manager.restore(items=[...])`."
            )
        return from_plain(states[host if len(states) == hosts else 0])


Item: TypeAlias = ArraysItem | IteratorItem


def checked_items(items: Any) -> dict[str, Item]:
    """The user's items, or an error for one that a checkpoint cannot hold."""
    if not isinstance(items, Mapping):
        raise TypeError(
            f"`items` must be a dict such as {{'params': params}}, but is a {type(items).__name__}."
        )
    if not items:
        raise ValueError("`items` is empty. Name what to save, as in {'params': params}.")
    checked: dict[str, Item] = {}
    for name, value in items.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"The name of an item must be a non-empty string, but is {name!r}.")
        has_state = all(hasattr(type(value), method) for method in ("get_state", "set_state"))
        is_iterator = has_state and not is_stateful(value)
        checked[name] = (IteratorItem if is_iterator else ArraysItem)(name, value)
    _check_names(path for _, paths in variables_of(checked.values()) for path in paths)
    return checked


def variables_of(items: Iterable[Item]) -> list[tuple[Variable, list[ArrayPath]]]:
    return [each for item in items if isinstance(item, ArraysItem) for each in item.variables]


def _check_names(paths: Iterable[ArrayPath]) -> None:
    taken: dict[str, ArrayPath] = {}
    for path in paths:
        name = array_name(path)
        if name in taken:
            raise ValueError(
                f"The arrays at {taken[name]} and {path} would both be stored as {name!r}. Rename "
                "one of the keys."
            )
        if {"", ".", ".."} & set(name.split("/")) or name == "_METADATA":
            raise ValueError(f"{name!r} cannot be the name of an array's folder. Rename the key.")
        taken[name] = path
