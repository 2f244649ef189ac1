"""Makes sense of a Variable's `initial_value`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jax.sharding import NamedSharding, PartitionSpec

from replicax import jaxprs
from replicax.core import arrays, jax_compat, nnx_graph
from replicax.core.context import warn
from replicax.core.mesh import ReplicaMesh, axis_names_in, outside_user_mesh, sharding_of
from replicax.variables.structure import Structure

# A value's structure, its arrays, and their annotations.
_Checked: TypeAlias = tuple[Structure, list[Any], list[PartitionSpec | None]]


@dataclasses.dataclass(frozen=True)
class InitialValue:
    """A pytree's arrays: given, to be computed by `compute`, or known only by shape and dtype."""

    structure: Structure
    leaves: list[Any]
    annotations: list[PartitionSpec | None]  # What Flax's `with_partitioning` says of each.
    compute: Callable[[], Sequence[Any]] | None = None
    jaxpr: jex.ClosedJaxpr | None = None  # That of `compute`.

    @property
    def is_abstract(self) -> bool:
        return self.compute is None and any(
            isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves
        )

    def specs(self, replicas: ReplicaMesh) -> list[PartitionSpec]:
        """How each array is sharded on the replicas' mesh, or would be once it is computed."""
        each = zip(self._own_specs(replicas), self.annotations, self.leaves)
        return [own or _on_mesh(asked, leaf.ndim, replicas) for own, asked, leaf in each]

    def _own_specs(self, replicas: ReplicaMesh) -> list[PartitionSpec]:
        own = [replicas.spec_of(sharding_of(leaf)) for leaf in self.leaves]
        if self.jaxpr is None or not _is_annotated(self.jaxpr, replicas):
            return own
        # A result's own annotation comes first: the compiler drops one that needs padding.
        jaxpr = jax_compat.open_jaxpr(self.jaxpr)[0]
        asked = {id(v): s for e in jaxpr.eqns for v, s in zip(e.outvars, _shardings_asked(e))}
        own = [x or replicas.spec_of(asked.get(id(var))) for x, var in zip(own, jaxpr.outvars)]
        found = own if all(own) else map(replicas.spec_of, _result_shardings(self.jaxpr, replicas))
        return [x or inferred for x, inferred in zip(own, found)]

    @classmethod
    def of(
        cls, value: Any, name: str, dtype: Any, shape: Any, seeds: Iterator[int]
    ) -> "InitialValue":
        """`seeds` gives each JAX initializer a key of its own, the same in every run."""
        dtype = _available(dtype, name)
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
        found = []

        def flat() -> list[Any]:
            structure, leaves, annotations = _checked_result(initialize, name, dtype)
            found.append((structure, annotations))
            return leaves

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)()
        ((structure, annotations),) = found
        return cls(structure, shapes, annotations, jex.jaxpr_as_fun(jaxpr), jaxpr)


def _checked_result(initialize: Callable[[], Any], name: str, dtype: Any) -> _Checked:
    try:
        return _checked(initialize(), name, dtype)
    except ValueError as error:
        if not nnx_graph.is_for_want_of_a_mesh(error):
            raise
        # NNX cannot shard its annotated Variables without `jax.set_mesh`, but the strategy can.
        with nnx_graph.without_eager_sharding():
            checked = _checked(initialize(), name, dtype)
        if not any(checked[2]):
            error.add_note("Return the module or its `nnx.state`, which keep their annotations.")
            raise
        return checked


def _on_mesh(spec: PartitionSpec | None, rank: int, replicas: ReplicaMesh) -> PartitionSpec:
    """An annotation without the axes that this mesh lacks, so that one model suits any mesh."""
    known = replicas.mesh.axis_names
    kept = [tuple(x for x in axis_names_in(entry) if x in known) or None for entry in spec or ()]
    return PartitionSpec(*kept) if any(kept) and len(kept) <= rank else PartitionSpec()


def _available(dtype: Any, name: str) -> Any:
    """`dtype`, or with a warning, the narrower one that JAX uses in its place."""
    if dtype is None or arrays.is_key(dtype):
        return dtype
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    # As in JAX, Python's `int` and `float` ask for no width.
    if narrow != jnp.dtype(dtype) and not any(dtype is kind for kind in arrays.NUMBER_TYPES):
        warn(
            f"{jnp.dtype(dtype)} is asked for, but JAX has no 64-bit types enabled, so {name} will "
            f"be {narrow}, and may overflow or round. Call `jax.config.update('jax_enable_x64', "
            f"True)` first, or ask for {narrow}."
        )
    return narrow


def _shardings_asked(eqn: jex.JaxprEqn) -> Sequence[object]:
    """Where `device_put`, `jit` or `with_sharding_constraint` is told to put each result."""
    params = eqn.params
    return params.get("devices") or params.get("out_shardings") or [params.get("sharding")]


def _is_annotated(jaxpr: jex.ClosedJaxpr, replicas: ReplicaMesh) -> bool:
    asked = [x for eqn in jaxprs.all_equations(jaxpr) for x in _shardings_asked(eqn)]
    closed_over = map(sharding_of, jax_compat.open_jaxpr(jaxpr)[1])
    return any(map(replicas.spec_of, [*asked, *closed_over]))


@outside_user_mesh
def _result_shardings(closed: jex.ClosedJaxpr, replicas: ReplicaMesh) -> list[NamedSharding]:
    """Asks the compiler, since the types of arrays on automatic axes do not show their sharding."""
    jaxpr, consts = jax_compat.open_jaxpr(closed)

    def on_mesh(sharding: object) -> NamedSharding:
        return NamedSharding(replicas.mesh, replicas.spec_of(sharding))

    def constrain(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        # Under `jit`, JAX may ignore a `device_put`, so each becomes a constraint.
        results = jaxprs.rebuild(eqn, operands, run)
        for i, asked in enumerate(_shardings_asked(eqn)):
            is_automatic = isinstance(asked, NamedSharding) and not asked.mesh.explicit_axes
            if is_automatic and "devices" in eqn.params:
                results[i] = jax.lax.with_sharding_constraint(results[i], on_mesh(asked))
        return results

    run = functools.partial(jaxprs.evaluate, rule=constrain)

    def initialize(consts: list[jax.Array], _: jax.Array) -> list[jax.Array]:
        return run(jex.ClosedJaxpr(jaxpr, consts), [])

    sharded = [sharding_of(x) if replicas.spec_of(sharding_of(x)) else None for x in consts]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in zip(consts, sharded)]
    # The unused argument makes JAX describe the results on the replicas' mesh.
    anchor = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicas.replicated)
    return jax.jit(initialize, keep_unused=True).lower(types, anchor).compile().output_shardings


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


def _checked(value: Any, name: str, dtype: Any) -> _Checked:
    structure, leaves = Structure.of(value, keeps_ties=True)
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
            checked.append(
                leaf.update(dtype=_available(leaf.dtype if target is None else target, name))
            )
        else:
            checked.append(arrays.as_array(leaf, what, target))
    return structure, checked, _annotations(value, structure)


def _annotations(value: Any, structure: Structure) -> list[PartitionSpec | None]:
    if structure.is_single:
        return [None]
    nodes = jax.tree.leaves_with_path(value, lambda x: nnx_graph.annotated_spec(x) is not None)
    specs = {path: nnx_graph.annotated_spec(node) for path, node in nodes}
    return [specs.get(path[:-1]) for path in structure.paths]
