"""Makes sense of a Variable's `initial_value`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax.core import arrays
from replicax.variables.structure import Structure


@dataclasses.dataclass(frozen=True)
class InitialValue:
    """A pytree's arrays: given, to be computed by `compute`, or known only by shape and dtype."""

    structure: Structure
    leaves: list[Any]
    compute: Callable[[], Sequence[Any]] | None = None
    jaxpr: Any = None  # That of `compute`.

    @property
    def is_abstract(self) -> bool:
        return self.compute is None and any(
            isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves
        )

    @classmethod
    def of(
        cls, value: Any, name: str, dtype: Any, shape: Any, seeds: Iterator[int]
    ) -> "InitialValue":
        """`seeds` gives each JAX initializer a key of its own, the same in every run."""
        if shape is not None:
            shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if callable(value) and (
            isinstance(value, functools.partial) or jax.tree_util.all_leaves([value])
        ):
            initial = cls._traced(_without_arguments(value, shape, dtype, seeds), name, dtype)
        else:
            initial = cls(*_checked(value, name, dtype))
        if shape is not None and [leaf.shape for leaf in initial.leaves] != [shape]:
            found = ", ".join(str(leaf.shape) for leaf in initial.leaves)
            raise ValueError(
                f"{name} has shape={shape}, but its initial value has {found}. Leave `shape` "
                "out, or give an initializer such as `jax.nn.initializers.zeros`."
            )
        return initial

    @classmethod
    def _traced(cls, initialize: Callable[[], Any], name: str, dtype: Any) -> "InitialValue":
        structures = []

        def flat() -> list[Any]:
            structure, leaves = _checked(initialize(), name, dtype)
            structures.append(structure)
            return leaves

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)()
        return cls(structures[0], shapes, jex.jaxpr_as_fun(jaxpr), jaxpr)


def _without_arguments(
    initializer: Callable[..., Any], shape: Any, dtype: Any, seeds: Iterator[int]
) -> Callable[[], Any]:
    try:
        parameters = inspect.signature(initializer).parameters.values()
    except ValueError:
        return initializer
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if not required and not (takes_any and shape is not None):
        return initializer
    if shape is None:
        raise TypeError(
            f"The initializer needs the arguments {required}. Pass `shape=` for a JAX "
            "initializer, or wrap it in a function of no arguments."
        )
    typed = (jnp.float32 if dtype is None else dtype,) if len(parameters) != 2 else ()
    if required[:1] == ["shape"]:
        return lambda: initializer(shape, *([dtype or jnp.float32] if len(parameters) > 1 else []))
    seed = next(seeds)
    return lambda: initializer(jax.random.key(seed), shape, *typed)


def _checked(value: Any, name: str, dtype: Any) -> tuple[Structure, list[Any]]:
    structure, leaves = Structure.of(value)
    if value is None or (structure.static_leaves and not leaves):
        raise TypeError(
            f"The initial value of {name} holds no array: {value!r:.80}. Give an array, a "
            "number, a pytree of them, or a function that returns one."
        )
    checked = []
    for index, leaf in enumerate(leaves):
        what = f"The initial value of {structure.label(name, index)}"
        target = None if arrays.is_key(getattr(leaf, "dtype", float)) else dtype
        if isinstance(leaf, jax.ShapeDtypeStruct):
            checked.append(leaf if target is None else leaf.update(dtype=jnp.dtype(target)))
        else:
            checked.append(arrays.as_array(leaf, what, target))
    return structure, checked
