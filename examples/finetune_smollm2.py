"""Fine-tunes SmolLM2 on a text file, on a mesh that the command line gives.

    python examples/finetune_smollm2.py book.txt --mesh data=-1,model=2
    replicax launch --workers 2 examples/finetune_smollm2.py book.txt --mesh data=-1,stage=2

The model and its step, in llama.py, know nothing of the mesh.
"""

import argparse
import functools
import json
import pathlib
import sys

import huggingface_hub
import llama
import numpy as np
import optax
import tokenizers
from flax import nnx
from jax.sharding import PartitionSpec as P

import replicax as rx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
AXES = {"data": -1, "stage": 1, "sequence": 1, "model": 1}

# An axis of size 1 shards nothing, so these rules serve every mesh.
RULES = {
    "(q|k|v|gate|up)_proj": P("stage", "model", "data"),
    "(o|down)_proj": P("stage", "data", "model"),
    "layernorm": P("stage"),
    "embed_tokens|lm_head": P("model", "data"),
}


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

    source = fetch(args.model)
    config = read_config(source)
    batches = read_batches(args, read_tokenizer(source))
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
        for file in ("config.json", "tokenizer.json"):
            (args.output / file).write_bytes((source / file).read_bytes())
        print(f"wrote {args.output}")


def fetch(name):
    """The folder of a model: `name` itself, or a download from the Hugging Face hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    paths = [huggingface_hub.hf_hub_download(name, file) for file in FILES]
    return pathlib.Path(paths[0]).parent


def read_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    is_plain = config.get("model_type") == "llama" and config.get("hidden_act") == "silu"
    if not is_plain or config.get("rope_scaling") or not config.get("tie_word_embeddings"):
        sys.exit(
            f"{folder} is not built like {MODEL}: a Llama with tied embeddings and plain RoPE."
        )
    return config


def read_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.


def read_batches(args, tokenizer):
    """One pass over the text, in shuffled windows. The last batch may be short."""
    tokens = np.array(tokenizer.encode(args.text.read_text("utf-8-sig")).ids, np.int32)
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


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=pathlib.Path, help="a UTF-8 text file")
    add("--mesh", type=mesh_sizes, default="data=-1", help=f"sizes for some of {list(AXES)}")
    add("--output", type=pathlib.Path, default="runs/smollm2", help="the folder for the result")
    add("--model", default=MODEL, help="a SmolLM2 on the hub, or a folder")
    add("--length", type=positive, default=128, help="tokens in a row")
    add("--batch-size", type=positive, default=8, help="rows in a batch, over all replicas")
    add("--microbatches", type=positive, default=4, help="parts of a batch, with several stages")
    add("--steps", type=positive, help="stop after this many steps")
    add("--learning-rate", type=float, default=5e-5, help="for AdamW")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="to compute in")
    add("--cpu-devices", type=positive, help="devices to simulate where there is no accelerator")
    args = parser.parse_args(argv)
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


if __name__ == "__main__":
    main()
