"""Fine-tunes a pretrained GPT-2 on a text file, on all devices of one host or of many.

    python examples/finetune_gpt2.py book.txt --output runs/book
    replicax launch --workers 2 examples/finetune_gpt2.py book.txt --output runs/book

Run it again to go on from the last checkpoint. SIGTERM saves one and exits.
"""

import sys

import finetuning
import gpt2
import grain
import jax
import numpy as np
import optax
from finetuning import positive

import replicax as rx


def main(argv=None):
    args = parse_arguments(argv)
    if args.cpu_devices:
        rx.set_cpu_device_count(args.cpu_devices)
    strategy = rx.MultiWorkerMirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
    is_chief = strategy.extended.should_save_summary
    log = (lambda text: print(text, flush=True)) if is_chief else (lambda text: None)

    source = gpt2.fetch(args.model)
    config, tokenizer, weights = gpt2.load(source)
    dataset = read_batches(args, config, tokenizer)
    steps = min(args.steps or len(dataset), len(dataset) // args.accumulate)

    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, steps // 10, steps)
    update = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    with strategy.scope():
        weights = rx.Variable(weights, name="weights")
        optimizer = rx.Optimizer(optax.MultiSteps(update, args.accumulate), weights)

    def train_step(tokens):
        def loss_fn(local):
            logits = gpt2.logits(local, tokens[:, :-1], config, args.dtype)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
            return rx.compute_average_loss(losses.mean(axis=1))

        loss, grads = jax.value_and_grad(loss_fn)(weights.local)
        optimizer.apply_gradients(grads)
        return loss

    batches = iter(strategy.distribute_dataset(dataset.to_iter_dataset()))
    items = {"weights": weights, "optimizer": optimizer, "batches": batches}
    with rx.CheckpointManager(args.output / "checkpoints", items, max_to_keep=2) as manager:
        done = manager.restore() or 0
        log(f"{strategy}: {done} of {steps} steps done")
        for step in range(done + 1, steps + 1):
            losses = [strategy.run(train_step, (next(batches),)) for _ in range(args.accumulate)]
            log(f"step {step}: loss {np.mean(strategy.reduce('sum', losses, axis=None)):.5f}")
            if manager.save_if_preempted(step):
                log(f"preempted: saved step {step}")
                return
            if step % args.save_every == 0 or step == steps:
                manager.save(step)

    trained = weights.numpy()  # Every host takes part in gathering the shards.
    if is_chief:
        gpt2.export(trained, source, args.output / "model")
        log(f"wrote {args.output / 'model'}")


def read_batches(args, config, tokenizer):
    """The text as batches of token windows, shuffled anew in each epoch."""
    if args.length > config["n_positions"]:
        sys.exit(f"--length is {args.length}, but the model takes {config['n_positions']} tokens.")
    tokens = finetuning.read_tokens(args.text, tokenizer)
    starts = range(0, len(tokens) - args.length, args.length)
    if len(starts) * args.epochs < args.batch_size * args.accumulate:
        sys.exit(
            f"{args.text} has {len(tokens)} tokens, too few for one step. Give more text, or "
            "lower --length, --batch-size or --accumulate."
        )
    windows = grain.MapDataset.source([tokens[i : i + args.length + 1] for i in starts])
    return windows.shuffle(seed=0).repeat(args.epochs).batch(args.batch_size)


def parse_arguments(argv):
    parser = finetuning.common_parser(__doc__, model="distilbert/distilgpt2", output="runs/gpt2")
    add = parser.add_argument
    add("--accumulate", type=positive, default=2, help="batches in a step")
    add("--epochs", type=positive, default=1, help="passes over the text")
    add("--save-every", type=positive, default=100, help="steps between checkpoints")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
