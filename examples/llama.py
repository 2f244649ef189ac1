"""A Llama language model, such as SmolLM2, in plain Flax NNX. It is written for one device.

Attributes have Hugging Face's names, and matrices PyTorch's (output, input) shape, so that the
published weights load as they are. The layers are stacked on axis 0.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Weight(nnx.Module):
    def __init__(self, shape, rngs=None):
        """Random with `rngs`, and otherwise the scale of a norm."""
        value = 0.02 * jax.random.normal(rngs.params(), shape) if rngs else jnp.ones(shape)
        self.weight = nnx.Param(value)

    def project(self, x):
        return jnp.einsum("...i,oi->...o", x, self.weight[...].astype(x.dtype))

    def normalise(self, x, epsilon):
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)
        return (wide * self.weight[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        self.head_width, self.base = width // config["num_attention_heads"], config["rope_theta"]
        shared = config["num_key_value_heads"] * self.head_width
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Weight((layers, outputs, width), rngs) for outputs in (width, shared, shared, width)
        )

    def __call__(self, x):
        q, k, v = (
            part.project(x).reshape(*x.shape[:2], -1, self.head_width)
            for part in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.o_proj.project(attended.reshape(x.shape))

    def rotated(self, x):
        """Rotary position embedding."""
        rates = float(self.base) ** (-jnp.arange(0, self.head_width, 2) / self.head_width)
        angles = jnp.arange(x.shape[1])[:, None, None] * rates
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(self, config, rngs):
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        self.gate_proj = Weight((layers, config["intermediate_size"], width), rngs)
        self.up_proj = Weight((layers, config["intermediate_size"], width), rngs)
        self.down_proj = Weight((layers, width, config["intermediate_size"]), rngs)

    def __call__(self, x):
        return self.down_proj.project(
            jax.nn.silu(self.gate_proj.project(x)) * self.up_proj.project(x)
        )


class Layers(nnx.Module):
    """All layers' weights. A slice of them along axis 0 is one layer, which can be called."""

    def __init__(self, config, rngs):
        shape = config["num_hidden_layers"], config["hidden_size"]
        self.input_layernorm, self.post_attention_layernorm = Weight(shape), Weight(shape)
        self.self_attn, self.mlp = Attention(config, rngs), FeedForward(config, rngs)
        self.epsilon = config["rms_norm_eps"]

    def __call__(self, x):
        x += self.self_attn(self.input_layernorm.normalise(x, self.epsilon))
        return x + self.mlp(self.post_attention_layernorm.normalise(x, self.epsilon))


def one_after_another(layer, layers, x):
    return jax.lax.scan(lambda x, one: (layer(x, one), None), x, layers)[0]


class Llama(nnx.Module):
    def __init__(self, config, rngs, dtype="float32"):
        """`config` is the model's config.json. Weights are float32, and `dtype` is computed in."""
        shape = config["vocab_size"], config["hidden_size"]
        self.embed_tokens, self.layers = Weight(shape, rngs), Layers(config, rngs)
        self.norm = Weight(shape[1:])
        self.lm_head = None if config["tie_word_embeddings"] else Weight(shape, rngs)
        self.dtype = dtype

    def __call__(self, tokens, run_layers=one_after_another):
        """The float32 logits of each next token."""
        x = self.embed_tokens.weight[...].astype(self.dtype)[tokens]
        x = run_layers(jax.checkpoint(lambda x, layer: layer(x), prevent_cse=False), self.layers, x)
        x = self.norm.normalise(x, self.layers.epsilon)
        return (self.lm_head or self.embed_tokens).project(x).astype(jnp.float32)


def train_step(model, optimizer, tokens, run_layers=one_after_another):
    def loss_fn(model):
        logits = model(tokens[:, :-1], run_layers)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss
