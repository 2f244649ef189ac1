"""Where the weights of the model in llama.py lie on a mesh."""

from jax.sharding import PartitionSpec as P

AXES = {"data": -1, "stage": 1, "sequence": 1, "model": 1}

# An axis of size 1 shards nothing, so these rules serve every mesh.
RULES = {
    "(q|k|v|gate|up)_proj": P("stage", "model", "data"),
    "(o|down)_proj": P("stage", "data", "model"),
    "layernorm": P("stage"),
    "embed_tokens|lm_head": P("model", "data"),
}
