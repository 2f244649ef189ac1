"""All that depends on JAX's version, or on more than its public API.

The contract tests in `tests/core/test_jax_compat.py` say which assumption a new JAX has broken.
"""

import contextlib
import dataclasses
import functools
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import config as jax_config
from jax._src.core import NamedAxisEffect, trace_state_strong_ref
from jax._src.interpreters import pxla
from jax.extend import core as jex
from jax.extend import random as jex_random
from jax.extend import source_info_util
from jax.interpreters import mlir, partial_eval

from replicax.core.cpu_tuning import sched_batch_threads

AnyJaxpr: TypeAlias = jex.Jaxpr | jex.ClosedJaxpr

# By default XLA's CPU compiler starts all gathers at once. In JAX 0.10 it also merges those
# that `jax.checkpoint` repeats, so that each layer stays whole until the backward pass.
CPU_OPTIONS_FOR_LEAST_MEMORY = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    **({"xla_disable_hlo_passes": "cse"} if jax.__version_info__ < (0, 12) else {}),
}
LONG_CPU_QUEUES_DEADLOCK = jax.__version_info__ < (0, 12)
# Earlier, XLA's CPU runtime starts the next collective once a `cond` has handed its own to another
# thread. Replicas can then pair different ones, which gives wrong sums or crashes.
ORDERS_COLLECTIVES_ACROSS_THREADS = jax.__version_info__ >= (0, 12, 1)
COMPILE_EVENTS = "/jax/core/compile/"  # How `jax.monitoring`'s names for them start.

# JAX 0.10 can compute wrong values when a constraint shards 3 rows over 4 devices of a mesh with a
# second axis. That case is right on 0.12.
SHARDS_UNEVENLY = jax.__version_info__ >= (0, 12)

# JAX 0.10 can crash the process when a program on several devices is given a deleted array.
REFUSES_DELETED_ARRAYS = jax.__version_info__ >= (0, 12)


def backend_started() -> bool:
    """Whether JAX has fixed its devices. Asking does not start it."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


current_trace: Callable[[], Any] = functools.partial(jex.find_top_trace, ())

with jax.core.eval_context():
    _EAGER_TRACE = current_trace()


def is_eager() -> bool:
    """True outside every JAX transformation."""
    return trace_state_strong_ref.value is _EAGER_TRACE  # `current_trace`, but quicker.


# The values of all the settings in the key of `jax.jit`'s cache of traces.
trace_context: Callable[[], tuple[object, ...]] = jax_config.trace_context


def value_in(trace: Any, x: Any) -> Any:
    """What `x` is in an enclosing trace, seen through differentiation. None if it is not there."""
    while isinstance(x, jax.core.Tracer) and x._trace is not trace:
        x = getattr(x, "primal", None)
    return x if isinstance(x, jax.Array) else None


def device_put_like(
    example: jax.Array, devices: Sequence[Any]
) -> Callable[[Sequence[Any]], jax.Array]:
    """Makes arrays like `example` from a NumPy shard for each device. It checks nothing."""
    aval, sharding = example.aval, example.sharding  # type: ignore[attr-defined]
    return lambda shards: pxla.batched_device_put(aval, sharding, shards, devices)


def array_type(shape: Sequence[int], dtype: Any, weak_type: bool = False) -> jax.core.ShapedArray:
    """An array's type on the present mesh, so that it equals the types of computed arrays."""
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return jax.core.ShapedArray(shape, dtype, weak_type, sharding=sharding)


def open_jaxpr(closed: AnyJaxpr) -> tuple[jex.Jaxpr, Sequence[Any]]:
    """Splits a jaxpr, closed or not, into its equations and its constants."""
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    return jaxpr, getattr(closed, "consts", ())


def jaxpr_like(
    closed: AnyJaxpr,
    constants: dict[jex.Var, Any],
    eqns: Sequence[jex.JaxprEqn],
    outputs: Sequence[Any],
    effects: set[Any],
) -> jex.ClosedJaxpr:
    """Another jaxpr of the same arguments."""
    old = open_jaxpr(closed)[0]
    debug_info = old.debug_info._replace(result_paths=None)
    jaxpr = jex.Jaxpr(list(constants), old.invars, outputs, eqns, effects, debug_info)
    return jex.ClosedJaxpr(jaxpr, list(constants.values()))


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (jex.Jaxpr, jex.ClosedJaxpr))


def scan_counts(eqn: jex.JaxprEqn) -> tuple[int, int]:
    """How many operands of a `scan` equation are constants, and how many are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_options(eqn: jex.JaxprEqn) -> dict[str, Any]:
    """The arguments of the `jax.shard_map` that made `eqn`."""
    options = {name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": eqn.params["newly_manual_axes"]}


def switch_like(
    eqn: jex.JaxprEqn, index: Any, branches: Sequence[Callable[..., Any]], operand: Any
) -> Any:
    """`lax.switch`. If `eqn` is from `lax.platform_dependent`, only one branch may be lowered."""
    if (platforms := eqn.params.get("branches_platforms")) is None:
        return jax.lax.switch(index, branches, operand)
    named = {name: fn for names, fn in zip(platforms, branches) for name in names or ["default"]}
    return jax.lax.platform_dependent(operand, **named)


@contextlib.contextmanager
def equation_context(eqn: jex.JaxprEqn) -> Iterator[None]:
    """Gives new equations the source line, profile name and settings of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack),
        eqn.ctx.manager,
    ):
        yield


def source_line(eqn: jex.JaxprEqn) -> str:
    """The user's line that made `eqn`."""
    return source_info_util.summarize(eqn.source_info)


def is_backward(eqn: jex.JaxprEqn) -> bool:
    """Whether `eqn` was made by the backward pass of `jax.grad`. Only its name stack shows it."""
    return "transpose(" in str(eqn.source_info.name_stack)


def is_refusal_of_refs(error: NotImplementedError) -> bool:
    """Whether JAX could not transform a `cond` that uses a ref. Only the text shows it."""
    return "State effect not supported" in str(error)


def has_side_effects(eqn_or_jaxpr: jex.JaxprEqn | AnyJaxpr) -> bool:
    """True for callbacks, prints and refs. Using a named axis is no side effect."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in eqn_or_jaxpr.effects)


def is_callback(eqn: jex.JaxprEqn) -> bool:
    """Whether `eqn` calls Python. `jax.pure_callback` does so with no side effect."""
    return eqn.primitive.name.endswith("_callback")


def is_in_callback() -> bool:
    """Whether a running program has called the present code. Only the stack shows it."""
    frame: Any = sys._getframe()
    while frame is not None:
        is_jax = frame.f_globals.get("__name__") == "jax._src.callback"
        if is_jax and frame.f_code.co_name == "_wrapped_callback":
            return True
        frame = frame.f_back
    return False


def was_interrupted(error: Exception) -> bool:
    """Whether Ctrl-C reached a callback, which XLA reports as text."""
    return "\nKeyboardInterrupt" in str(error)


@functools.cache
def ordered_effect() -> jex.Effect:
    """The effect of an ordered `jax.debug.callback`, which `vmap` and `checkpoint` allow."""
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects
    return effect


def lower_as_ordered_callback(primitive: jex.Primitive) -> None:
    """Lowers it to a call of its parameter `fn`. One whose results are all unused is dropped."""

    def lower(ctx: Any, *args: Any, fn: Callable[..., Sequence[Any]], **_: Any) -> Any:
        effect = ordered_effect()
        inputs = ctx.tokens_in.get(effect), list(args), ctx.avals_in, ctx.avals_out
        outputs, token, _keep_alive = mlir.emit_python_callback(
            ctx, lambda *arrays: tuple(fn(*arrays)), *inputs, has_side_effect=True
        )
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
        return outputs

    def drop_if_unused(used: list[bool], *rest: Any) -> tuple[list[bool], jex.JaxprEqn | None]:
        eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
        is_needed = any(used) or not used
        return [is_needed] * len(eqn.invars), eqn if is_needed else None

    partial_eval.dce_rules[primitive] = drop_if_unused
    mlir.register_lowering(primitive, lower, cacheable=False)


def picklable(exported: jax.export.Exported) -> jax.export.Exported:
    """The program without its derivative, which is a closure."""
    return dataclasses.replace(exported, _get_vjp=None)


def hashes_positions(key: jax.core.ShapedArray) -> bool:
    """Whether each random number from such a key is `random_bits_at` its position in the array."""
    is_threefry = key.shape == () and key.dtype.name == "key<fry>"
    return is_threefry and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def random_bits_at(key: jax.Array, high: jax.Array, low: jax.Array, width: int) -> jax.Array:
    """`jax.random.bits` at the row-major positions whose 32-bit halves are `high` and `low`."""
    first, second = jex_random.threefry2x32_p.bind(*jax.random.key_data(key), high, low)
    if width == 64:
        return (first.astype("uint64") << 32) | second.astype("uint64")
    return (first ^ second).astype(f"uint{width}")


def without_dead_code(closed: AnyJaxpr, optional_inputs: int) -> tuple[jex.ClosedJaxpr, list[bool]]:
    """The jaxpr less what no output needs, and which of its first inputs it still takes."""
    jaxpr, consts = open_jaxpr(closed)
    required = [i >= optional_inputs for i in range(len(jaxpr.invars))]
    jaxpr, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), required)
    return jex.ClosedJaxpr(jaxpr, consts), is_used[:optional_inputs]


def wait_for_callbacks() -> None:
    """Like `jax.effects_barrier`. On JAX 0.10, that leaves one failure to fail all later calls."""
    from jax._src.dispatch import runtime_tokens

    try:
        jax.effects_barrier()
    finally:
        runtime_tokens.clear()


def pytree_registration(cls: type) -> Callable[[type], Any] | None:
    """What makes a copy of `cls` the same kind of pytree in another process, if it is one."""
    from jax._src.tree_util import _registry

    if cls not in _registry:
        return None
    flatten, unflatten = _registry[cls]
    known = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    if "meta_fields" in known:
        data, meta = list(known["data_fields"]), list(known["meta_fields"])
        dropped = [f for f in getattr(cls, "__dataclass_fields__", ()) if f not in data + meta]
        register: Any = jax.tree_util.register_dataclass
        return functools.partial(register, data_fields=data, meta_fields=meta, drop_fields=dropped)
    return functools.partial(
        jax.tree_util.register_pytree_node,
        flatten_func=flatten,
        unflatten_func=unflatten,
        flatten_with_keys_func=known.get("flatten_with_keys")
        or getattr(cls, "tree_flatten_with_keys", None),
    )


def checks_variance(axis_name: Any) -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    aval: Any = jax.typeof(jax.lax.axis_index(axis_name))
    return bool(aval.manual_axis_type.varying)


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes along which a `shard_map` with `check_vma=True` knows a value to vary."""
    return aval.manual_axis_type.varying


@contextlib.contextmanager
def wrapped_attribute(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a function of one of JAX's objects by `wrap(function)` for a while."""
    own = vars(owner).get(name)
    setattr(owner, name, wrap(own or getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def unjitted_shortcuts() -> list[tuple[object, str]]:
    """JAX's functions that ignore an operand when an array is empty, outside any `jax.jit`."""
    from jax._src.numpy import indexing
    from jax._src.ops import scatter

    return [
        (indexing, "rewriting_take"),
        (scatter, "_scatter_update"),
        (jex.primitives.conv_general_dilated_p, "bind"),  # Its backward rule does.
        (jax.core.Tracer, "repeat"),
        *((jax.numpy, name) for name in ("repeat", "resize", "delete", "insert")),
    ]


def after_library_jits(
    change: Callable[[AnyJaxpr, Sequence[Any], list[Any]], list[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Traced calls of JAX's own jitted functions give `change(jaxpr, operands, results)`."""
    from jax._src import pjit

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(params: Any, operands: Sequence[Any], fn: Any, *rest: Any) -> Any:
            result, leaves, tree, *others = original(params, operands, fn, *rest)
            if not is_eager() and str(getattr(fn, "__module__", "")).startswith("jax."):
                leaves = change(params.params["jaxpr"], operands, list(leaves))
                result = tree.unflatten(leaves)
            return result, leaves, tree, *others

        return call

    return wrapped_attribute(pjit, "_run_python_pjit", wrap)


def hide_from_tracebacks(folder: str) -> None:
    """Makes `source_line` and JAX's own messages point at the user's code, not at `folder`."""
    source_info_util.register_exclusion(folder)


def distributed_job() -> tuple[str, int, int, Any]:
    """The running `jax.distributed` job: coordinator, process count, our index, key-value store."""
    from jax._src.distributed import global_state as job

    return str(job.coordinator_address), job.num_processes, job.process_id, job.client


def detect_cluster(name: str) -> tuple[str, int, int]:
    """What one of JAX's detectors finds: the coordinator, the process count and our index.

    `jax.distributed.initialize` would try them all, and those for TPUs ask a metadata server.
    """
    from jax._src import clusters

    detector = getattr(clusters, name)
    if not detector.is_env_present():
        raise RuntimeError(f"JAX's {name} does not find its launcher.")
    address = detector.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
    return address, detector.get_process_count(), detector.get_process_id()


def bind_cpu_collectives(ip: str) -> None:
    """Makes gloo listen at `ip`. Left alone it looks up the host's name, which may lead nowhere."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        with sched_batch_threads():
            gloo = _jax.make_gloo_tcp_collectives(distributed_job()[3], hostname=ip)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


@functools.cache
def let_each_process_cache_cpu_programs() -> None:
    """JAX lets only process 0 write to the persistent cache, since all are to read its entries.

    On CPU, each process has keys of its own. The others would compile anew after every restart.
    """
    from jax._src import compiler

    write = compiler._cache_write
    job = types.SimpleNamespace(global_state=types.SimpleNamespace(process_id=0))
    as_first = types.FunctionType(write.__code__, vars(compiler) | {"distributed": job})

    def write_own(key: str, seconds: float, name: str, backend: Any, *rest: Any) -> None:
        (as_first if backend.platform == "cpu" else write)(key, seconds, name, backend, *rest)

    compiler._cache_write = write_own  # type: ignore[assignment]


def unbound_axis(error: NameError, names: Sequence[str]) -> str | None:
    """Which of these axes a collective named outside any `shard_map`. Only the text tells."""
    words = str(error).partition("unbound axis name: ")[2]
    return next((name for name in names if words.startswith(f"{name}.") or words == name), None)


def shardings_to_compare(arrays: Sequence[jax.Array]) -> list[Any]:
    """Equal for arrays that lie alike. `Array.sharding` would run Python code for each."""
    try:
        return list(map(operator.attrgetter("_sharding"), arrays))
    except AttributeError:  # A random key has only the public one.
        return [array.sharding for array in arrays]


def is_jit_disabled() -> bool:
    return jax_config.disable_jit.value


def jits_plainly() -> bool:
    """Whether `jit` is on and no mesh is set."""
    return not jax_config.disable_jit.value and not jax.sharding.get_abstract_mesh().axis_names


@contextlib.contextmanager
def collectives_on_real_arrays(
    sizes: Mapping[str, int], apply: Callable[..., Any]
) -> Iterator[None]:
    """Makes `apply(primitive, *operands, **params)` run each collective on these axes."""
    from unittest import mock

    from jax._src.lax import parallel

    names = "psum pmax pmin all_gather reduce_scatter all_to_all ppermute axis_index"
    real = parallel.core

    def axis_env() -> Any:
        # Only the collectives see the axes. If all of JAX did, `jax_debug_nans` would recurse.
        with real.extend_axis_env_nd(list(sizes.items())):
            return real.get_axis_env()

    # `lax.psum` takes all that is no tracer for a constant, and multiplies it by the axis's size.
    changes = {"Tracer": (jax.core.Tracer, jax.Array), "get_axis_env": axis_env}
    core = types.SimpleNamespace(**vars(real) | changes)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(parallel, "core", core))
        for primitive in (getattr(parallel, f"{name}_p") for name in names.split()):
            impl = functools.partial(apply, primitive)
            patches.enter_context(mock.patch.object(primitive, "impl", impl))
        yield
