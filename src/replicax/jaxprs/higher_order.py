"""Opens the equations that hold jaxprs (calls, control flow, `shard_map`), and rebuilds them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias

import jax
from jax import lax
from jax.extend import core as jex

from replicax.core import arrays, jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.custom_rules import CUSTOM_CALLS
from replicax.jaxprs.equations import T, bind, evaluate, shape_of, type_of

# Traces the body with this number, on the `passed` and then the `scanned` arrays.
RunBody: TypeAlias = Callable[[int, list[Any]], Sequence[Any]]

_PLAIN_CALLS = ("jit", "closed_call", "call", "core_call", "eval_jaxpr")
_CALLS = (*_PLAIN_CALLS, "remat2", *CUSTOM_CALLS)


@dataclasses.dataclass
class Opened(Generic[T]):
    """An equation's bodies, and its operands by their role. They may be values of any kind.

    Body `i` takes `fixed[i] + passed + scanned`. A `while` has its condition and then its body.
    """

    eqn: jex.JaxprEqn
    bodies: Sequence[AnyJaxpr]
    fixed: Sequence[list[T]]  # For each body, what a rebuilt one simply closes over.
    passed: list[T]  # A call's arguments, or a loop's first carry.
    scanned: Sequence[T] = ()
    selector: Sequence[T] = ()  # The branch index, if it is a `cond`.

    @property
    def is_loop(self) -> bool:
        return self.eqn.primitive.name in ("scan", "while")

    def is_condition(self, body: int) -> bool:
        """Whether this body only decides if the loop goes on. All others give the results."""
        return self.eqn.primitive.name == "while" and body == 0

    def inputs(self, body: int) -> list[T]:
        return [*self.fixed[body], *self.passed, *self.scanned]

    def rebuild(self, run: RunBody) -> list[Any]:
        """Traces the same operation with `run` for its bodies. Only `fixed` may hold non-arrays.

        Control flow and `shard_map` may be given more `passed` values than they had, after those.
        """
        return list(_TABLE[self.eqn.primitive.name][1](self, run))


def open_equation(eqn: jex.JaxprEqn, operands: Sequence[T]) -> Opened[T] | None:
    """None unless `eqn` is a call, control flow or a `shard_map`."""
    entry = _TABLE.get(eqn.primitive.name)
    return entry[0](eqn, list(operands)) if entry else None


def rebuild(
    eqn: jex.JaxprEqn, operands: Sequence[Any], run: Callable[[AnyJaxpr, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Like `bind`, but each body of `eqn` is replaced by what `run(body, arguments)` traces.

    The results must keep their types. A call keeps its shardings, policy and derivative rules.
    Inside a `jit` or a custom derivative, `run` may use no traced value but its arguments.
    """
    if (opened := open_equation(eqn, operands)) is None:
        return bind(eqn, operands)
    return opened.rebuild(lambda i, args: run(opened.bodies[i], opened.fixed[i] + args))


def is_plain_call(eqn: jex.JaxprEqn) -> bool:
    """Whether it may be inlined with no change in meaning, even under differentiation."""
    return eqn.primitive.name in _PLAIN_CALLS


def called_jaxpr(eqn: jex.JaxprEqn) -> AnyJaxpr | None:
    """The body of a `jit`, `checkpoint` or custom derivative; None for other equations."""
    return eqn.params[_body_key(eqn)] if eqn.primitive.name in _CALLS else None


def is_recomputation(eqn: jex.JaxprEqn) -> bool:
    """True for the backward pass of a `jax.checkpoint`."""
    return eqn.primitive.name == "remat2" and eqn.params["differentiated"]


def repeats_forward_pass(eqn: jex.JaxprEqn) -> bool:
    """Whether it is forward work that a `jax.checkpoint` does again. Only its name shows that."""
    return "rematted_computation" in str(eqn.source_info.name_stack)


def recomputed_operands(eqn: jex.JaxprEqn) -> list[int]:
    """The operands to put behind a barrier if `eqn` is inlined, or XLA undoes the checkpoint."""
    if not (is_recomputation(eqn) and eqn.params["prevent_cse"]):
        return []
    types = enumerate(map(type_of, eqn.invars))
    return [i for i, aval in types if aval.shape and arrays.is_inexact(aval.dtype)]


def _body_key(eqn: jex.JaxprEqn) -> str:
    return "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"


def _open_call(eqn: jex.JaxprEqn, operands: list[T]) -> Opened[T]:
    return Opened(eqn, [eqn.params[_body_key(eqn)]], [[]], operands)


def _rebuild_call(call: Opened[Any], run: RunBody) -> Sequence[Any]:
    eqn, params = call.eqn, dict(call.eqn.params)
    types = [var.aval for var in jax_compat.open_jaxpr(call.bodies[0])[0].invars]
    body: AnyJaxpr = jax.make_jaxpr(lambda *args: run(0, list(args)))(*types)
    consts: Sequence[Any] = ()
    if eqn.primitive.name == "remat2":  # Its body can hold no constants, so they become operands.
        jaxpr, consts = jax_compat.open_jaxpr(body)
        hoisted = jax.make_jaxpr(lambda c, args: evaluate(jex.ClosedJaxpr(jaxpr, c), args))
        body = hoisted(list(consts), types).jaxpr
        if isinstance(params["prevent_cse"], tuple):
            params["prevent_cse"] = (False,) * len(consts) + params["prevent_cse"]
    return bind(eqn.replace(params=params | {_body_key(eqn): body}), [*consts, *call.passed])


def _rebuild_shard_map(call: Opened[Any], run: RunBody) -> Sequence[Any]:
    options = jax_compat.shard_map_options(call.eqn)
    options["in_specs"] += (jax.P(),) * (len(call.passed) - len(call.eqn.invars))
    return jax.shard_map(lambda *args: tuple(run(0, list(args))), **options)(*call.passed)


def _open_cond(eqn: jex.JaxprEqn, operands: list[T]) -> Opened[T]:
    branches = eqn.params["branches"]
    return Opened(eqn, branches, [operands[1:]] * len(branches), [], selector=operands[:1])


def _rebuild_cond(cond: Opened[Any], run: RunBody) -> Sequence[Any]:
    branches = [functools.partial(run, i) for i in range(len(cond.bodies))]
    return jax_compat.switch_like(cond.eqn, cond.selector[0], branches, cond.passed)


def _open_scan(eqn: jex.JaxprEqn, operands: list[T]) -> Opened[T]:
    consts, carry = jax_compat.scan_counts(eqn)
    fixed, rest = operands[:consts], operands[consts:]
    return Opened(eqn, [eqn.params["jaxpr"]], [fixed], rest[:carry], rest[carry:])


def _rebuild_scan(scan: Opened[Any], run: RunBody) -> Sequence[Any]:
    def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = list(run(0, carry + x))
        return outputs[: len(carry)], outputs[len(carry) :]

    options = {name: scan.eqn.params[name] for name in ("length", "reverse", "unroll")}
    last, ys = lax.scan(body, scan.passed, list(scan.scanned), **options)
    return last + ys


def _open_while(eqn: jex.JaxprEqn, operands: list[T]) -> Opened[T]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    bodies = [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    return Opened(eqn, bodies, [operands[:first], operands[first:second]], operands[second:])


def _rebuild_while(loop: Opened[Any], run: RunBody) -> Sequence[Any]:
    def body(carry: list[Any]) -> list[Any]:
        new = list(run(1, carry))
        if not shape_of(jax_compat.open_jaxpr(loop.bodies[0])[0].outvars[0]):
            return new
        # Under `vmap` each example has its own condition, and keeps its carry once that fails.
        (active,) = run(0, carry)
        masks = (lax.broadcast_in_dim(active, x.shape, range(active.ndim)) for x in new)
        return list(map(lax.select, masks, new, carry))

    def goes_on(carry: list[Any]) -> Any:
        (active,) = run(0, carry)
        return active.any() if getattr(active, "shape", ()) else active

    return lax.while_loop(goes_on, body, loop.passed)


_TABLE: dict[str, tuple[Callable[..., Opened[Any]], Callable[..., Sequence[Any]]]] = {
    **dict.fromkeys(_CALLS, (_open_call, _rebuild_call)),
    "shard_map": (_open_call, _rebuild_shard_map),
    "cond": (_open_cond, _rebuild_cond),
    "scan": (_open_scan, _rebuild_scan),
    "while": (_open_while, _rebuild_while),
}
