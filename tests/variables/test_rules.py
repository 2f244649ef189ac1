"""`RulePartitioner` and hybrid sharding: which array gets which shards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from tools import variable

import replicax as rx
from replicax.variables import partitioners

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_rules(rules, otherwise=None):
    partitioner = rx.RulePartitioner(rules, otherwise)
    return rx.MirroredStrategy(mesh={"data": -1, "model": 2}, variable_partitioner=partitioner)


def types(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def shard_shapes(shardings, tree):
    return jax.tree.map(lambda sharding, x: sharding.shard_shape(x.shape), shardings, tree)


def placed_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


def test_the_first_match_wins_for_variables_and_placed_trees():
    rules = {
        "^a/0/w$": P("data", "model"),
        "/w": P(None, "model"),
        "norm|step": P(),
        "e": P("model"),
    }
    strategy = with_rules(rules, rx.FullyShardedPartitioner(num_shards=2))
    tree = {
        "a": [types(w=(8, 4)), types(w=(8, 4), norm=(4,))],
        "stack": types(k=(4, 2, 6), b=(4, 2)),
        **types(scale=()),
    }
    want = {
        "a": [{"w": (2, 2)}, {"w": (8, 2), "norm": (4,)}],
        "stack": {"k": (4, 2, 3), "b": (4, 1)},
        "scale": (),
    }
    assert shard_shapes(variable(strategy, tree).sharding, tree) == want
    assert placed_shapes(strategy.place(tree)) == want


class Attention(nnx.Module):
    def __init__(self):
        self.query = nnx.Param(np.ones((8, 4), np.float32))
        self.value = nnx.Param(np.ones((8, 4), np.float32))


def test_a_flax_box_adds_no_key_and_an_attribute_named_value_keeps_its_own():
    strategy = with_rules({"^query$": P("data"), "^value$": P(None, "model")})
    state, want = nnx.state(Attention()), [(2, 4), (8, 2)]
    for tree in (
        variable(strategy, state).value,
        strategy.place(state),
        strategy.place(Attention()),
    ):
        assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(tree)] == want


def test_optimizer_state_follows_its_parameter_and_factored_moments_stay_whole():
    strategy, params = (
        with_rules({"^w$": P("data", "model"), "v_": P(None, "model")}),
        types(w=(8, 4)),
    )
    both = optax.chain(optax.trace(0.9), optax.adafactor(min_dim_size_to_factor=2))
    _, (trace, (factored, *_)) = strategy.place((params, jax.eval_shape(both.init, params)))
    assert placed_shapes(trace.trace) == {"w": (2, 2)}
    assert placed_shapes([factored.v_row["w"], factored.v_col["w"]]) == [(4,), (8,)]


def test_a_rule_that_matches_nothing_is_reported_once_all_variables_are_made():
    strategy = with_rules({"table": P("data"), "head": P("model"), "kernal": P("data")})
    with (
        pytest.warns(UserWarning, match=r"nothing: \['kernal'\].*'table', 'head'"),
        strategy.scope(),
    ):
        table = rx.Variable(jax.ShapeDtypeStruct((8,), jnp.float32), name="table")
        rx.Variable(types(head=(8,)))
    assert table.sharding.shard_shape((8,)) == (2,)
    variable(strategy, types(kernel=(8,)))
    with pytest.warns(UserWarning, match="kernal"):
        with_rules({"kernal": P("data")}).place(types(kernel=(8,)))
    with pytest.warns(UserWarning, match="kernal"):
        variable(strategy, types(kernel=(8,)), partitioner=rx.RulePartitioner({"kernal": P()}))
    with pytest.warns(UserWarning, match="kernal"):
        with_rules({"kernel": rx.RulePartitioner({"kernal": P()})}).place(types(kernel=(8,)))


def test_a_variable_pads_where_place_has_to_warn():
    strategy, table = with_rules({"table": P("model")}), np.arange(5, dtype=np.float32)
    padded = variable(strategy, {"table": table})
    assert padded.sharding["table"].shard_shape((6,)) == (3,)
    np.testing.assert_array_equal(padded.numpy()["table"], table)
    with pytest.warns(UserWarning, match=r"shape \(5,\) of 'table'.*shape \(6,\)"):
        assert placed_shapes(strategy.place(types(table=(5,)))) == {"table": (5,)}


def test_servers_split_the_first_dimension_that_a_rule_names():
    rules = rx.RulePartitioner({"up": P(None, "model"), "norm": P()}, rx.FixedShardsPartitioner(2))
    choices = [partitioners.choice_for(rules, path, (4, 6), "f4") for path in ("up", "norm", "x")]
    found = [partitioners.choose_shards(choice, (4, 6), "f4", 3) for choice in choices]
    assert found == [(1, 3), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P("data", "model"), r"2 entries, but 'mlp/bias' has shape \(8,\)"),
        (P("tensor"), "for 'mlp/bias': it names the unknown axis 'tensor'"),
        (P(("model", "model")), "repeats the axis 'model'"),
    ],
)
def test_a_spec_that_does_not_fit_names_the_parameter(spec, message):
    strategy, tree = with_rules({"mlp": spec}), {"mlp": types(bias=(8,))}
    with pytest.raises(ValueError, match=message):
        variable(strategy, tree)
    with pytest.raises(ValueError, match=message):
        strategy.place(tree)


def test_bad_arguments():
    with pytest.raises(TypeError, match="dict from patterns"):
        rx.RulePartitioner([("kernel", P())])
    with pytest.raises(ValueError, match="'\\*/kernel' is no regular expression"):
        rx.RulePartitioner({"*/kernel": P()})
    with pytest.raises(TypeError, match="'kernel' must give a `PartitionSpec`"):
        rx.RulePartitioner({"kernel": (None, "model")})
    with pytest.raises(ValueError, match="`num_shards` must be at least 1"):
        rx.FullyShardedPartitioner(num_shards=0)
