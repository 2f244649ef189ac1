"""examples/finetune_smollm2.py on a tiny Llama that is made here, so nothing is downloaded."""

import importlib
import json
import re

import numpy as np
import pytest
import scipy.special
import tokenizers
from pages import ROOT
from safetensors.numpy import load_file, save_file

WORDS, WIDTH, LAYERS, LENGTH = 12, 8, 2, 4
CONFIG = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True}
CONFIG |= {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 6, "rope_theta": 10}
CONFIG |= {"num_hidden_layers": LAYERS, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"rms_norm_eps": 1e-5}
TEXT = np.arange(3 * LENGTH + 1) % 7


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_smollm2")


@pytest.fixture
def folder(tmp_path):
    """A model in Hugging Face's format, and a text of three rows."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in TEXT))
    layer = {f"self_attn.{x}_proj": (n, WIDTH) for x, n in zip("qkvo", (WIDTH, 4, 4, WIDTH))}
    layer |= {"mlp.gate_proj": (6, WIDTH), "mlp.up_proj": (6, WIDTH), "mlp.down_proj": (WIDTH, 6)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (WORDS, WIDTH), "norm": (WIDTH,)}
    rng = np.random.default_rng(0)
    weights = {f"model.{k}.weight": rng.normal(0, 0.6, v).astype("f4") for k, v in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def numpy_loss(folder):
    """Llama's loss on the text, from the weights as the file has them."""
    w = {key[6:-7]: x for key, x in load_file(folder / "model.safetensors").items()}

    def norm(name, x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * w[name]

    def rotated(x):
        z = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(LENGTH), [1, 10**-0.5]))
        return np.hstack([z.real, z.imag])

    losses = []
    for row in (TEXT[i : i + LENGTH + 1] for i in range(0, 3 * LENGTH, LENGTH)):
        x = w["embed_tokens"][row[:-1]]
        for at in (f"layers.{i}" for i in range(LAYERS)):
            h = norm(f"{at}.input_layernorm", x)
            q, k, v = (h @ w[f"{at}.self_attn.{name}_proj"].T for name in "qkv")
            scores = [np.tril(np.exp(rotated(head) @ rotated(k).T / 2)) for head in np.hsplit(q, 2)]
            heads = np.hstack([each / each.sum(1, keepdims=True) @ v for each in scores])
            x = x + heads @ w[f"{at}.self_attn.o_proj"].T
            h = norm(f"{at}.post_attention_layernorm", x)
            gate, up = (h @ w[f"{at}.mlp.{name}_proj"].T for name in ("gate", "up"))
            x = x + gate / (1 + np.exp(-gate)) * up @ w[f"{at}.mlp.down_proj"].T
        logits = norm("norm", x) @ w["embed_tokens"].T
        losses.append(-scipy.special.log_softmax(logits, axis=1)[range(LENGTH), row[1:]])
    return np.mean(losses)


@pytest.mark.slow
def test_on_a_mesh_the_loss_is_numpys_and_the_written_model_is_better(script, folder, capsys):
    options = f"--length {LENGTH} --dtype float32 --learning-rate 0.02 --mesh stage=2,model=2"
    paths = folder / "text.txt", "--model", folder, "--output", folder / "out"
    script.main([*map(str, paths), *options.split()])
    (loss,) = re.findall(r"loss (\S+)", capsys.readouterr().out)
    assert float(loss) == pytest.approx(numpy_loss(folder), abs=1e-4)
    assert numpy_loss(folder / "out") < float(loss) - 0.1


def test_the_model_knows_nothing_of_the_library_and_a_bad_mesh_says_so(script, folder, capsys):
    assert not re.search(r"replicax|\brx\b", (ROOT / "examples" / "llama.py").read_text())
    with pytest.raises(SystemExit):
        script.main([str(folder / "text.txt"), "--mesh", "tensor=2"])
    assert "with axes among" in capsys.readouterr().err
