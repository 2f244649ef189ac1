"""What a checkpoint holds of each item: its arrays, or an iterator's state."""

import json
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

import jax

from replicax.checkpoints.array_groups import (
    NUMBER_TYPES,
    ArrayGroup,
    ArrayPath,
    ArraysOfVariable,
    PlainArrays,
    array_name,
    folder_name,
    path_of,
)
from replicax.core import arrays, nnx_graph
from replicax.core.state_adapters import adapter_for
from replicax.core.state_tree import StateTree, is_equinox_module
from replicax.inputs.dataset import DistributedDataset
from replicax.inputs.iterator import DistributedIterator
from replicax.inputs.plain import from_plain, to_plain
from replicax.variables.variable import Variable, is_stateful

_PLAIN_TYPES = (*arrays.ARRAY_TYPES, jax.ShapeDtypeStruct, *NUMBER_TYPES)


class ArraysItem:
    """A tree of Variables, of objects that hold variables, or of plain arrays."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        self.groups: list[ArrayGroup] = []
        self.loose_arrays: list[jax.Array] = []  # Those that no object updates in place.
        self.optimizer_state: set[str] = set()  # The names of the arrays that are such state.
        self._rebuilt = value
        self._add_tree((name,), value, is_root=True)

    @property
    def types(self) -> dict[str, str]:
        """Each array's dtype and logical shape, by its name."""
        return {name: text for group in self.groups for name, text in group.types.items()}

    def restored_value(self, refilled: set[int]) -> Any:
        """The value after a restore. `refilled` has the containers that other items have used."""
        if self._rebuilt is self.value:
            return self.value
        return _refill(self.value, self._rebuilt, refilled)

    def _add_tree(self, start: ArrayPath, tree: Any, is_root: bool) -> None:
        state = StateTree.of(tree, lambda x: is_stateful(x) or adapter_for(x) is not None)
        in_equinox, outer = state.enclosing(is_equinox_module), state.form.outer.num_leaves
        plain: dict[int, ArrayPath] = {}
        for i, (keys, leaf) in enumerate(zip(state.paths(), state.leaves)):
            path = start + path_of(keys)
            is_bare_number = leaf is tree and type(leaf) in NUMBER_TYPES
            if issubclass(type(leaf), Variable):
                self.groups.append(ArraysOfVariable(path, leaf))
                if leaf.name == "optimizer state":  # It may be an item without its Optimizer.
                    self.optimizer_state.update(self.groups[-1].types)
            elif is_stateful(leaf):
                self._add_tree(path, leaf.state_variables(), is_root=False)
            elif adapter := adapter_for(leaf):
                self._add_holders(path, adapter(leaf))
            elif isinstance(leaf, _PLAIN_TYPES) and (is_root or i >= outer) and not is_bare_number:
                plain[i] = path
                if i < outer and isinstance(leaf, jax.Array):
                    self.loose_arrays.append(leaf)
            elif i < outer and in_equinox[i] is None and not nnx_graph.is_nnx_object(leaf):
                raise self._refusal(keys, leaf)

        def put_back(values: Mapping[int, Any]) -> None:
            leaves, places = list(state.leaves), list(plain)
            for number, value in values.items():
                leaves[places[number]] = value
            rebuilt = state.update(leaves)
            if places[0] < outer:
                self._rebuilt = rebuilt

        if plain:
            values = [state.leaves[i] for i in plain]
            self.groups.append(PlainArrays(list(plain.values()), values, put_back))

    def _add_holders(self, start: ArrayPath, tree: Mapping[str, Any]) -> None:
        found: dict[int, tuple[ArrayPath, Any]] = {}
        for keys, holder in jax.tree.leaves_with_path(dict(tree), lambda x: hasattr(x, "assign")):
            found.setdefault(id(holder), (start + path_of(keys), holder))
        paths, holders = [path for path, _ in found.values()], [x for _, x in found.values()]

        def put_back(values: Mapping[int, Any]) -> None:
            for number, value in values.items():
                holders[number].assign(value)

        self.groups.append(PlainArrays(paths, [holder.value for holder in holders], put_back))

    def _refusal(self, keys: jax.tree_util.KeyPath, leaf: object) -> TypeError:
        fix = "Put other values in an `rx.Variable`, or give the class `state_variables()`."
        if isinstance(leaf, DistributedDataset):
            fix = "Pass `iter(dataset)`, and take the batches from that iterator."
        elif _has_iterator_state(leaf):
            fix = "An iterator must be an item of its own, and not lie inside another."
        return TypeError(
            f"Item {self.name!r}{jax.tree_util.keystr(keys)} is a {type(leaf).__name__}, but a "
            "checkpoint holds Variables, Optimizers, KeyStreams, models, trees of arrays, and "
            f"iterators with `get_state` and `set_state`. {fix}"
        )


def _has_iterator_state(value: object) -> bool:
    return all(hasattr(type(value), method) for method in ("get_state", "set_state"))


def _refill(old: Any, new: Any, refilled: set[int]) -> Any:
    """`new`, written into the dicts and lists at the top of `old`. None of them is used twice."""
    if not isinstance(old, (MutableMapping, list)) or id(old) in refilled:
        return new
    refilled.add(id(old))
    keys: Any = range(len(old)) if isinstance(old, list) else list(old)
    for key in keys:
        # Only a plain container is entered: others may make their children anew on each access.
        is_plain = type(old) in (dict, list)
        old[key] = _refill(old[key], new[key], refilled) if is_plain else new[key]
    return old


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
        is_iterator = _has_iterator_state(value) and not is_stateful(value)
        checked[name] = (IteratorItem if is_iterator else ArraysItem)(name, value)
    _check_names(path for group in groups_of(checked) for path in group.paths)
    return checked


def groups_of(items: Mapping[str, Item]) -> list[ArrayGroup]:
    """All the items' arrays, in an order that is the same on all hosts."""
    ordered = (items[name] for name in sorted(items))
    return [group for item in ordered if isinstance(item, ArraysItem) for group in item.groups]


def _check_names(paths: Iterable[ArrayPath]) -> None:
    taken: dict[str, ArrayPath] = {}
    for path in paths:
        name = folder_name(array_name(path))
        if name in taken:
            raise ValueError(
                f"The arrays at {taken[name]} and {path} would both be stored as {name!r}. Rename "
                "one of the keys."
            )
        if {"", ".", ".."} & set(name.split("/")) or name == "_METADATA":
            raise ValueError(f"{name!r} cannot be the name of an array's folder. Rename the key.")
        taken[name] = path
