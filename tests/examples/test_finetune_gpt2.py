"""examples/finetune_gpt2.py on a tiny GPT-2 that is made here, so nothing is downloaded."""

import importlib
import json
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
from pages import ROOT

WORDS, WIDTH, HEADS, LAYERS, LENGTH = 13, 12, 2, 2, 6


@pytest.fixture()
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_gpt2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in Hugging Face's format, and a text of 13 rows."""
    folder, random = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    config = {"n_layer": LAYERS, "n_head": HEADS, "n_positions": 8, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {f"w{i}": i for i in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(" ".join(f"w{i % 7}" for i in range(13 * LENGTH + 1)))

    layer = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layer |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    parts = {f"h.{i}.{k}": v for i in range(LAYERS) for k, v in layer.items()} | {"ln_f": (1,)}
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (8, WIDTH), "h.0.attn.bias": (1, 1, 8, 8)}
    for name, widths in parts.items():
        shapes[f"{name}.weight"] = tuple(n * WIDTH for n in widths)
        shapes[f"{name}.bias"] = (widths[-1] * WIDTH,)
    weights = {f"transformer.{k}": random.normal(0, 0.4, v).astype("f") for k, v in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def arguments(folder, output, *more):
    options = f"--length {LENGTH} --batch-size 7 --learning-rate 0.02".split()
    return [
        *map(str, (folder / "text.txt", "--model", folder, "--output", output)),
        *options,
        *more,
    ]


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def numpy_logits(stored, tokens):
    """GPT-2 for one row, from the weights as the file has them."""

    def w(name):
        return stored[f"transformer.{name}"]

    def norm(name, x):
        y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return y * w(f"{name}.weight") + w(f"{name}.bias")

    def dense(name, x):
        return x @ w(f"{name}.weight") + w(f"{name}.bias")

    x = w("wte.weight")[tokens] + w("wpe.weight")[: len(tokens)]
    for h in (f"h.{i}" for i in range(LAYERS)):
        parts = np.split(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3 * HEADS, axis=1)
        heads = []
        for q, k, v in (parts[head::HEADS] for head in range(HEADS)):
            scores = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + dense(f"{h}.attn.c_proj", np.hstack(heads))
        y = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(f"{h}.mlp.c_proj", y)
    return norm("ln_f", x) @ w("wte.weight").T


def test_logits_are_those_of_numpy_also_after_export(script, folder, tmp_path):
    config, _, weights = script.gpt2.load(folder)
    tokens = np.array([3, 1, 4, 1, 5, 9, 2])
    got = jax.jit(lambda: script.gpt2.logits(weights, tokens[None], config))()[0]
    script.gpt2.export(weights, folder, tmp_path)
    for place in (folder, tmp_path):
        stored = safetensors.numpy.load_file(place / "model.safetensors")
        np.testing.assert_allclose(got, numpy_logits(stored, tokens), atol=1e-4)


def plain_jax_losses(script, argv, steps):
    args = script.parse_arguments(argv)
    config, tokenizer, weights = script.gpt2.load(script.gpt2.fetch(args.model))
    batches = iter(script.read_batches(args, config, tokenizer))
    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, steps // 10, steps)
    update = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def loss_fn(weights, tokens):
        logits = script.gpt2.logits(weights, tokens[:, :-1], config)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def step(weights, state, tokens):
        loss, grads = jax.value_and_grad(loss_fn)(weights, tokens)
        updates, state = update.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    state, losses = update.init(weights), []
    for _ in range(steps):
        weights, state, loss = step(weights, state, np.vstack([next(batches), next(batches)]))
        losses.append(float(loss))
    return losses


@pytest.mark.slow
def test_two_hosts_are_preempted_and_one_goes_on_as_plain_jax_would(
    script, folder, tmp_path, capsys
):
    steps = 50
    argv = arguments(folder, tmp_path, "--dtype=float32", "--epochs=70", f"--steps={steps}")
    launch = [sys.executable, "-m", "replicax", "launch", "--workers=2", script.__file__, *argv]
    launch.append("--save-every=1")  # Slow, so that the signal comes long before the end.
    with subprocess.Popen(launch, stdout=subprocess.PIPE, text=True) as job:
        before = ""
        for line in job.stdout:
            before += line
            if "step 1:" in line:
                job.send_signal(signal.SIGTERM)
    saved = int(re.search(r"preempted: saved step (\d+)", before)[1])
    assert saved < steps

    script.main(argv)  # On eight replicas, so one of them has no rows.
    losses = losses_in(before) | (after := losses_in(capsys.readouterr().out))
    assert list(after) == list(range(saved + 1, steps + 1))
    np.testing.assert_allclose(list(losses.values()), plain_jax_losses(script, argv, steps), 2e-3)
    assert losses[steps] < losses[1] / 2
    assert (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.slow
def test_bfloat16_trains_float32_weights(script, folder, tmp_path, capsys):
    script.main(arguments(folder, tmp_path, "--batch-size=8", "--epochs=8", "--steps=6"))
    losses = losses_in(capsys.readouterr().out)
    assert losses[6] < losses[1] - 0.2
    stored = safetensors.numpy.load_file(tmp_path / "model" / "model.safetensors")
    assert {x.dtype for x in stored.values()} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("option", "message"), [("--length=9", "takes 8 tokens"), ("--accumulate=3", "Give more text")]
)
def test_settings_that_do_not_fit_say_so(script, folder, tmp_path, option, message):
    with pytest.raises(SystemExit, match=message):
        script.main(arguments(folder, tmp_path, option))
