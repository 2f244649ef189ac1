"""Turns the containers that people keep batches in into pytrees, with the same ways to read them.

The user's own classes are never registered with JAX, since that would change them for the whole
process, and make the user's own registration fail.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from replicax.core.operators import ArrayOperators


class _MethodBesideColumn(ArrayOperators):
    """A dict's method whose name is also a key. As in pandas, the attribute is not the column."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    @property  # JAX only asks whether it is there, and would then raise an error of its own.
    def __jax_array__(self) -> NoReturn:  # type: ignore[override]
        name = self._method.__name__
        raise TypeError(
            f"`batch.{name}` is a dict's method. For the column, use `batch[{name!r}]`."
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            return self.__jax_array__
        raise AttributeError(name)


def _method(name: str) -> Any:
    def get(batch: dict[Any, Any]) -> Any:
        method = getattr(dict, name).__get__(batch)
        return _MethodBesideColumn(method) if name in batch else method

    return property(get)


@jax.tree_util.register_pytree_with_keys_class
class AttributeDict(dict[Any, Any]):
    """A dict whose keys are attributes too, as a tokenizer's and a DataFrame's are."""

    __slots__ = ()
    items, keys, values = _method("items"), _method("keys"), _method("values")

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The batch has no {name!r}. Its keys are {list(self)}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def tree_flatten_with_keys(self) -> tuple[list[tuple[DictKey, Any]], tuple[Hashable, ...]]:
        keys = tuple(sorted(self, key=lambda key: (type(key).__name__, key)))
        return [(DictKey(key), self[key]) for key in keys], keys

    @classmethod
    def tree_unflatten(cls, keys: Sequence[Hashable], values: Iterable[Any]) -> "AttributeDict":
        return cls(zip(keys, values))


def is_data_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def is_record_class(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace)


def is_container(leaf: object) -> bool:
    """True for what JAX takes for a leaf, but `as_pytree` can open."""
    return isinstance(leaf, Mapping) or is_record_class(type(leaf)) or is_data_frame(leaf)


def as_pytree(container: Any, what: str) -> Any:
    """A pytree node with the same children. `what` names the container in errors."""
    if is_data_frame(container):
        names = list(container.columns)
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{what} has several columns named {repeated[0]!r}. Rename them.")
        return AttributeDict({name: container[name] for name in names})
    if isinstance(container, Mapping):
        items = {key: container[key] for key in container}
        names = [key for key in items if isinstance(key, str) and not hasattr(dict, key)]
        has_attributes = any(hasattr(container, name) for name in names)
        return AttributeDict(items) if has_attributes else items
    fields = _attribute_names(container)
    return _new_record(type(container), fields, [getattr(container, name) for name in fields])


def _attribute_names(record: Any) -> tuple[str, ...]:
    fields = (
        [f.name for f in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else []
    )
    others = sorted(set(getattr(record, "__dict__", ())) - set(fields))
    return tuple(name for name in [*fields, *others] if hasattr(record, name))


def _new_record(cls: type, names: Sequence[str], values: Iterable[Any]) -> Any:
    """It skips `__post_init__`, whose checks and conversions are meant for the source's arrays."""
    subclass: Any = pytree_subclass(cls)
    base: Any = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
    record = base.__new__(subclass)
    for name, value in zip(names, values):
        base.__setattr__(record, name, value)
    return record


@functools.cache
def pytree_subclass(cls: type) -> type:
    """A subclass of a dataclass or namespace that is a pytree of its attributes."""

    def flatten(record: Any) -> tuple[list[tuple[GetAttrKey, Any]], tuple[str, ...]]:
        names = _attribute_names(record)
        return [(GetAttrKey(name), getattr(record, name)) for name in names], names

    def reduce(record: Any) -> tuple[Any, ...]:
        children, names = flatten(record)
        return _new_record, (cls, names, [value for _, value in children])

    if "_pytree_of" in vars(cls):
        return cls
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__slots__": ()}
    members |= {"__reduce__": reduce, "_pytree_of": cls}  # type: ignore[dict-item]
    subclass = types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members))
    jax.tree_util.register_pytree_with_keys(subclass, flatten, functools.partial(_new_record, cls))
    return subclass
