"""Memory of the unannotated Llama in examples/, by the TPU compiler. It needs libtpu and no TPU.

    python -m benchmarks.large_models [--figures 70b sequence pipeline]

Weights and Adam's state are float32, the arithmetic is bfloat16, and each layer is recomputed.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import replicax as rx
from examples import llama
from examples.llama_sharding import AXES, RULES

LENGTH = 4096


def config_of(layers, width, hidden, heads):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
        "rope_theta": 10000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


LLAMA_70B, SMALL = config_of(80, 8192, 28672, 64), config_of(16, 1024, 4096, 8)


def report_for(config, topology, rows_per_replica, **sizes):
    def make_state():
        model = llama.Llama(config, nnx.Rngs(0), "bfloat16")
        return model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    strategy = rx.MirroredStrategy(mesh=AXES, variable_partitioner=rx.RulePartitioner(RULES))
    step = llama.train_step
    if "stage" in sizes:
        in_stages = functools.partial(rx.pipeline, axis="stage", microbatches=rows_per_replica)
        step = functools.partial(step, run_layers=in_stages)
    step = strategy.jit(step, donate_argnums=(0, 1), batch_spec=P("data", "sequence"))
    state = strategy.place(nnx.eval_shape(make_state))
    tokens = jax.ShapeDtypeStruct((rows_per_replica, LENGTH + 1), jnp.int32)
    report = rx.explain(strategy, step, *state, tokens, topology=topology, mesh=AXES | sizes)
    print(f"{report.heading}\n  {report.verdict}: {report.memory}", flush=True)
    return report


def layer_bytes(report):
    """One device's weights and Adam state, without its shards of the two embeddings."""
    embeddings = 3 * 4 * 2 * SMALL["vocab_size"] * SMALL["hidden_size"]
    return report.input_bytes - embeddings / report.num_replicas


def main():
    figures = ["70b", "sequence", "pipeline"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figures", nargs="+", choices=figures, default=figures)
    chosen = set(parser.parse_args().figures)
    if "70b" in chosen:
        report_for(LLAMA_70B, "v5e:16x16", 1, model=8)
    # Four replicas of four rows, on one chip each and then on four.
    if chosen & {"sequence", "pipeline"}:
        whole = report_for(SMALL, "v5e:2x2", 4)
    if "sequence" in chosen:
        split = report_for(SMALL, "v5e:4x4", 4, sequence=4)
        ratio = split.temporary_bytes / whole.temporary_bytes
        print(f"Temporaries, with the sequence split 4 ways: {ratio:.3f}")
    if "pipeline" in chosen:
        staged = report_for(SMALL, "v5e:4x4", 4, stage=4)
        print(f"Layers held, with 4 stages: {layer_bytes(staged) / layer_bytes(whole):.3f}")
        for each in staged.collectives:
            if "stage" in each.axes:
                print(f"  between stages: {each.count} x {each.kind} of {each.type}")


if __name__ == "__main__":
    main()
