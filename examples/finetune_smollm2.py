"""Fine-tunes SmolLM2 on a text file, on a mesh that the command line gives.

    python examples/finetune_smollm2.py book.txt --mesh data=-1,model=2
    replicax launch --workers 2 examples/finetune_smollm2.py book.txt --mesh data=-1,stage=2

The model and its step, in llama.py, know nothing of the mesh. llama_sharding.py has the rules.
"""

import argparse
import functools
import json
import sys

import finetuning
import llama
import numpy as np
import optax
from finetuning import positive
from flax import nnx
from jax.sharding import PartitionSpec as P
from llama_sharding import AXES, RULES

import replicax as rx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_strategy(mesh):
    partitioner = rx.RulePartitioner(RULES)
    return rx.MultiWorkerMirroredStrategy(mesh=AXES | mesh, variable_partitioner=partitioner)


def make_step(strategy, microbatches):
    run_layers = functools.partial(rx.pipeline, axis="stage", microbatches=microbatches)
    step = functools.partial(llama.train_step, run_layers=run_layers)
    return strategy.jit(step, donate_argnums=(0, 1), batch_spec=P("data", "sequence"))


def load_model(strategy, folder, config, dtype="float32"):
    """Only shapes are placed, and each host then reads its own shards into them."""
    model = strategy.place(nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0), dtype)))
    return rx.load_safetensors(folder, model, rename=lambda key: key.removeprefix("model."))


def main(argv=None):
    args = parse_arguments(argv)
    if args.cpu_devices:
        rx.set_cpu_device_count(args.cpu_devices)
    strategy = make_strategy(args.mesh)
    is_chief = strategy.extended.should_save_summary

    source = finetuning.fetch(args.model)
    config = read_config(source)
    batches = read_batches(args, finetuning.read_tokenizer(source))
    model = load_model(strategy, source, config, args.dtype)
    update = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    optimizer = strategy.place(nnx.Optimizer(model, update, wrt=nnx.Param))

    step = make_step(strategy, args.microbatches)
    for number, tokens in enumerate(strategy.distribute_dataset(batches), 1):
        loss = step(model, optimizer, tokens)
        if is_chief:
            print(f"step {number}: loss {loss:.5f}", flush=True)

    rx.save_safetensors(args.output / "model.safetensors", {"model": model}, unstack="model.layers")
    if is_chief:
        finetuning.copy_settings(source, args.output)
        print(f"wrote {args.output}")


def read_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    is_plain = config.get("model_type") == "llama" and config.get("hidden_act") == "silu"
    if not is_plain or config.get("rope_scaling") or not config.get("tie_word_embeddings"):
        sys.exit(
            f"{folder} is not built like {MODEL}: a Llama with tied embeddings and plain RoPE."
        )
    return config


def read_batches(args, tokenizer):
    """One pass over the text, in shuffled windows. The last batch may be short."""
    tokens = finetuning.read_tokens(args.text, tokenizer)
    starts = np.random.default_rng(0).permutation(range(0, len(tokens) - args.length, args.length))
    if not len(starts):
        sys.exit(f"{args.text} has only {len(tokens)} tokens. Give more text, or lower --length.")
    rows = tokens[starts[:, None] + np.arange(args.length + 1)]
    return np.split(rows, range(args.batch_size, len(rows), args.batch_size))[: args.steps]


def mesh_sizes(text):
    pairs = [part.strip().partition("=")[::2] for part in text.split(",")]
    if not all(name in AXES and size.lstrip("-").isdecimal() for name, size in pairs):
        raise argparse.ArgumentTypeError(f"write data=-1,model=2, with axes among {list(AXES)}")
    return {name: int(size) for name, size in pairs}


def parse_arguments(argv):
    parser = finetuning.common_parser(__doc__, model=MODEL, output="runs/smollm2")
    add = parser.add_argument
    add("--mesh", type=mesh_sizes, default="data=-1", help=f"sizes for some of {list(AXES)}")
    add("--microbatches", type=positive, default=4, help="parts of a batch, with several stages")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
