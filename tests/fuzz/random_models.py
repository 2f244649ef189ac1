"""Seeded random models, as trees of small layers and of the transformations around them.

A layer maps a `State` to a `State`. It reaches weights, Variables and other replicas only through
a `World`, so that one model runs both under replicax and in plain JAX on one device.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, VOCABULARY = 4, 6


class State(NamedTuple):
    rows: jax.Array  # [rows, WIDTH]
    shared: jax.Array  # [WIDTH], equal on all replicas. It ends up in a mirrored Variable.
    tally: jax.Array  # What plain JAX counts where replicax writes to a Variable.


class Inputs(NamedTuple):
    params: dict
    ids: jax.Array


def initial_params(rng):
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,), "table": (VOCABULARY, WIDTH)}
    return {name: 0.6 * rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scaled_gradient(factor, x):
    return x


scaled_gradient.defvjp(lambda factor, x: (x, None), lambda factor, _, g: (factor * g,))


@jax.custom_jvp
def surrogate_sine(x):
    return jnp.sin(x)


surrogate_sine.defjvp(lambda x, t: (surrogate_sine(*x), t[0] / (1 + x[0] ** 2)))


def _gated(h, w):
    first, second, third = jnp.split(h @ jnp.concatenate([w, w.T, w * w], 1), 3, axis=1)
    return first * jax.nn.sigmoid(second) + third


def _normalized(h, mean, variance):
    return (h - mean[None]) * lax.rsqrt(variance + 0.5)[None]


def _loop_of_own_length(h, w):
    """The number of passes depends on this replica's rows, and the result does not."""
    h, w = lax.stop_gradient((h, w))

    def again(carry):
        return carry[0] + 1, jnp.maximum(carry[1], jnp.roll(jnp.tanh(h @ w) + 0 * carry[1], 1, 1))

    return lax.while_loop(lambda c: c[0] < 1 + (h.sum() > 0), again, (0, h))[1]


def _segment_means(world, h, ids):
    return world.total(jax.ops.segment_sum(h, ids, VOCABULARY)) / world.row_count(h)


# Each gives new rows from the world, the rows, the shared vector, a weight by name, and the ids.
LOCAL = {
    "tanh": lambda o, h, u, p, ids: jnp.tanh(h),
    "gelu": lambda o, h, u, p, ids: jax.nn.gelu(h),
    "softplus": lambda o, h, u, p, ids: jax.nn.softplus(h) - 1,
    "softmax": lambda o, h, u, p, ids: h * jax.nn.softmax(h),
    "scale": lambda o, h, u, p, ids: h * jnp.cos(u)[None],
    "flatten": lambda o, h, u, p, ids: h.reshape(len(h), 2, 2).mT.reshape(len(h), -1),
    "roll": lambda o, h, u, p, ids: jnp.roll(h, 1, axis=1),
    "sort": lambda o, h, u, p, ids: jnp.sort(h, axis=1),
    "cumsum": lambda o, h, u, p, ids: jnp.cumsum(h, axis=1) / 2,
    "repeat": lambda o, h, u, p, ids: jnp.repeat(h, 2, axis=0)[::2],
    "median": lambda o, h, u, p, ids: jnp.sin(jnp.median(h[:, None] * h[..., None], axis=2)),
    "pick": lambda o, h, u, p, ids: h - jnp.take_along_axis(h, ids[:, None] % WIDTH, 1) / 2,
    "set": lambda o, h, u, p, ids: jnp.ones_like(h).at[:, 1:].set(h[:, :-1]),
    "custom_vjp": lambda o, h, u, p, ids: scaled_gradient(-1.0, h) + scaled_gradient(0.5, h) / 2,
    "custom_jvp": lambda o, h, u, p, ids: surrogate_sine(h),
    "read": lambda o, h, u, p, ids: h * o.constant()[None],
}
WEIGHTED = {
    "dense": lambda o, h, u, p, ids: jnp.tanh(h @ p("w") + p("b")[None]),
    "gated": lambda o, h, u, p, ids: jnp.tanh(_gated(h, p("w"))),
    "take": lambda o, h, u, p, ids: h + jnp.take(p("table"), ids, axis=0),
    "index": lambda o, h, u, p, ids: h * jnp.cos(p("table")[ids]),
    "map": lambda o, h, u, p, ids: lax.map(functools.partial(jnp.dot, p("w")), jnp.sin(h)),
    "vmap": lambda o, h, u, p, ids: jax.vmap(jnp.convolve, (0, None))(h, p("b"))[:, :WIDTH] / 2,
    "own loop": lambda o, h, u, p, ids: h + _loop_of_own_length(h, p("w")) / 2,
    "by columns": lambda o, h, u, p, ids: jnp.sin(o.product_by_columns(h, p("w"))),
}
COLLECTIVE = {
    "moments": lambda o, h, u, p, ids: _normalized(h, *o.moments(h)),
    "centre": lambda o, h, u, p, ids: h - o.total(h.sum(0))[None] / (2 * o.row_count(h)),
    "max": lambda o, h, u, p, ids: h - o.largest(h.max(0, initial=-9.0))[None] / 2,
    "attend": lambda o, h, u, p, ids: jax.nn.softmax(h @ o.gathered(h).T) @ o.gathered(h) + h,
    "segments": lambda o, h, u, p, ids: h + _segment_means(o, h, ids)[ids],
    "mean loss": lambda o, h, u, p, ids: h * jnp.cos(o.total(o.average(h[:, 0]))),
}
# Each gives a new shared vector, and says what it needs.
SHARED = {
    "turn": (lambda o, h, u, p, ids: jax.nn.softplus(jnp.roll(u, 1)) - 1, set()),
    "power step": (lambda o, h, u, p, ids: jnp.tanh(p("w") @ u + 0.1), {"weights"}),
    "running mean": (lambda o, h, u, p, ids: (u + o.moments(h)[0]) / 2, {"collectives"}),
}
# What the layers inside each transformation may not use.
TRANSFORMATIONS = {
    "jit": set(),
    "scan": {"writes in a cond"},  # JAX cannot differentiate those in a loop, so they raise.
    "fori_loop": {"writes in a cond"},
    "cond": set(),
    "checkpoint": {"writes"},
    "own cond": {"writes", "collectives", "shared", "gathers"},
}


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    inner: tuple["Layer", ...] = ()

    def __repr__(self):
        return f"{self.name}{list(self.inner) if self.inner else ''}"


def random_layers(rng, count, depth, by_shard, banned=frozenset()):
    """With `by_shard`, each use of a weight gathers it, which is a collective."""
    if by_shard and "gathers" in banned:
        banned = banned | {"weights"}
    shared = [name for name, (_, needs) in SHARED.items() if not needs & banned]
    kinds = [
        (3, list(LOCAL)),
        (3 * ("weights" not in banned), list(WEIGHTED)),
        (2 * ("collectives" not in banned), list(COLLECTIVE)),
        (2 * ("shared" not in banned), shared),
        (0.7 * ("writes" not in banned), ["write"]),
        (2.5 * depth, list(TRANSFORMATIONS)),
    ]
    odds = np.array([odd for odd, _ in kinds])
    layers = []
    for kind in rng.choice(len(kinds), count, p=odds / odds.sum()):
        name, inner = str(rng.choice(kinds[kind][1])), ()
        if name in TRANSFORMATIONS:
            inside = banned | TRANSFORMATIONS[name]
            if name == "cond" and "writes in a cond" in banned:
                inside |= {"writes"}
            inner = random_layers(rng, rng.integers(1, 4), depth - 1, by_shard, inside)
        layers.append(Layer(name, inner))
    return tuple(layers)


def apply(layers, world, inputs, state):
    for layer in layers:
        state = (_transform if layer.inner else _apply_one)(layer, world, inputs, state)
    return state


def _apply_one(layer, world, inputs, state):
    if layer.name == "write":
        return state._replace(tally=world.count(state.tally, jnp.sin(state.rows).sum()))
    given = world, state.rows, state.shared, lambda n: world.whole(inputs.params[n]), inputs.ids
    if layer.name in SHARED:
        return state._replace(shared=SHARED[layer.name][0](*given))
    return state._replace(rows=(LOCAL | WEIGHTED | COLLECTIVE)[layer.name](*given))


def _transform(layer, world, inputs, state):
    def body(state, layers=layer.inner):
        return apply(layers, world, inputs, state)

    def scanned(state, scale):
        state = body(state._replace(rows=state.rows * scale))
        return state, state.shared

    match layer.name:
        case "jit":
            jitted = jax.jit(functools.partial(apply, layer.inner, world))
            return jitted(inputs, jitted(inputs, state))
        case "checkpoint":
            return jax.checkpoint(body)(state)
        case "fori_loop":
            return lax.fori_loop(0, 2, lambda _, state: body(state), state)
        case "scan":
            state, history = lax.scan(scanned, state, jnp.array([0.9, -0.7]))
            return state._replace(shared=history.mean(0))
        case "cond":
            return lax.cond(state.shared[0] > 0.05, body, lambda s: body(s, layer.inner[1:]), state)
        case "own cond":  # The replicas take different branches, which give the same rows.
            branches = lambda: body(state).rows, lambda: 2 * (body(state).rows / 2)
            return state._replace(rows=lax.cond(state.rows.sum() > 0, *branches))
