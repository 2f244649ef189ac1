"""What metrics cost. `python -m benchmarks.training_loop` measures what micro-batches save."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

import replicax as rx
from benchmarks import timing
from benchmarks.contenders.jax_model import ADAM, example_losses, token_logits
from benchmarks.contenders.with_replicax import strategy_for
from benchmarks.workloads import WORKLOADS

TRANSFORMER = WORKLOADS["transformer"]


def model(strategy, workload):
    with strategy.scope():
        params = rx.Variable(workload.weights())
        optimizer = rx.Optimizer(ADAM, params)
    (batch,) = strategy.distribute_dataset([workload.batch()])
    return params, optimizer, batch


def memory(strategy):
    """The compiler's temporaries for the transformer on 256 rows, where activations dominate."""
    workload = dataclasses.replace(TRANSFORMER, batch_size=256)
    params, optimizer, batch = model(strategy, workload)

    def loss_sum_and_rows(p, rows):
        return jnp.sum(example_losses(workload, p, rows)), len(rows)

    def step_with(count):
        def step(batch):
            found = rx.accumulate_gradients(
                loss_sum_and_rows, params.value, batch, microbatches=count
            )
            optimizer.apply_gradients(found[1])

        return step

    for view, wrap in ("run", lambda step: step), ("jit", strategy.jit):
        one, eight = (
            rx.explain(strategy, wrap(step_with(n)), batch).temporary_bytes for n in (1, 8)
        )
        print(
            f"{view}: temporaries with 8 micro-batches / with 1: {eight / one:.3f}, target at most "
            f"0.25; {eight / 1e6:.0f} MB against {one / 1e6:.0f} MB"
        )


def metrics(settings):
    """The transformer's step with a token count, a mean loss and an accuracy, against none."""
    strategy = strategy_for(settings.job)
    params, optimizer, batch = model(strategy, TRANSFORMER)
    with strategy.scope():
        tokens, loss, accuracy = rx.metrics.Sum("int64"), rx.metrics.Mean(), rx.metrics.Mean()

    def step(batch, with_metrics):
        def loss_fn(p):
            logits = token_logits(TRANSFORMER, p, batch)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
            return rx.compute_average_loss(losses.mean(axis=1)), (logits, losses)

        (share, (logits, losses)), grads = jax.value_and_grad(loss_fn, has_aux=True)(params.value)
        optimizer.apply_gradients(grads)
        if with_metrics:
            tokens.update_state(batch[:, 1:] > 0)
            loss.update_state(losses)
            accuracy.update_state(logits.argmax(-1) == batch[:, 1:])
        return share

    def timer(with_metrics):
        call = functools.partial(strategy.run, step, (batch, with_metrics))
        return timing.timer_of(call, jax.block_until_ready)

    rounds = settings.rounds(timing.MANY_ROUNDS)
    return {"transformer": timing.compare(timer(True), timer(False), 1.02, rounds=rounds, calls=3)}


if __name__ == "__main__":
    rx.set_cpu_device_count(2)
    memory(rx.MirroredStrategy(jax.devices()[:2]))
