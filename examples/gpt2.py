"""GPT-2 in plain JAX, with its weights under the names that Hugging Face gives them.

The layers are stacked under "h" and scanned. Each is gathered only while it runs, so the same
code takes whole weights and the `.local` of a sharded Variable.
"""

import functools
import json

import finetuning
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import replicax as rx

fetch = finetuning.fetch


def load(folder):
    """The settings, the tokenizer and the float32 weights."""
    config = json.loads((folder / "config.json").read_text())
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored = {k.removeprefix("transformer."): v.astype(np.float32) for k, v in stored.items()}
    weights = {k: v for k, v in stored.items() if k.startswith(("wte.", "wpe.", "ln_f."))}
    names = [k.removeprefix("h.0.") for k in stored if k.startswith("h.0.")]
    weights["h"] = {
        name: np.stack([stored[f"h.{i}.{name}"] for i in range(config["n_layer"])])
        for name in names
        if name not in ("attn.bias", "attn.masked_bias")  # Causal masks, not weights.
    }
    return config, finetuning.read_tokenizer(folder), weights


def export(weights, source, folder):
    """Writes a model folder that `load` and the `transformers` library both read."""
    stored = {k: v for k, v in weights.items() if k != "h"}
    for name, stacked in weights["h"].items():
        stored |= {f"h.{i}.{name}": layer for i, layer in enumerate(stacked)}
    folder.mkdir(parents=True, exist_ok=True)
    stored = {f"transformer.{k}": np.ascontiguousarray(v) for k, v in stored.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    finetuning.copy_settings(source, folder)


def logits(weights, tokens, config, dtype=jnp.float32):
    """Float32 logits of each next token, computed in `dtype`."""

    def whole(part):
        # Casting first halves what the replicas send.
        return rx.unshard(jax.tree.map(lambda x: x.astype(dtype), part))

    def norm(w, name, x):
        y = jax.nn.standardize(
            x.astype(jnp.float32), epsilon=config["layer_norm_epsilon"], algorithm="stable"
        )
        return y.astype(dtype) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(w, name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(x, layer):
        w, heads = whole(layer), config["n_head"]
        qkv = dense(w, "attn.c_attn", norm(w, "ln_1", x))
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 3 * heads, x.shape[-1] // heads), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(w, "attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(w, "mlp.c_fc", norm(w, "ln_2", x)))
        return x + dense(w, "mlp.c_proj", hidden), None

    w = whole({k: v for k, v in weights.items() if k != "h"})
    x = jnp.asarray(w["wte.weight"])[tokens] + w["wpe.weight"][: tokens.shape[1]]
    x, _ = jax.lax.scan(block, x, weights["h"])
    return jnp.matmul(norm(w, "ln_f", x), w["wte.weight"].T, preferred_element_type=jnp.float32)
