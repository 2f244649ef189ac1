"""Compares the logits of gpt2.py or llama.py with those of `transformers`, which needs PyTorch.

python examples/compare_with_transformers.py [MODEL]
"""

import json
import sys

import finetuning
import gpt2
import numpy as np
import torch
import transformers

import replicax as rx

TEXT = (
    "A strategy decides where replicas run and where variables live. The step function sees one "
    "replica's rows, and the optimizer adds up the gradients, so the result is that of one device."
)


def our_logits(folder, tokens, dtype):
    if json.loads((folder / "config.json").read_bytes())["model_type"] == "gpt2":
        config, _, weights = gpt2.load(folder)
        return gpt2.logits(weights, tokens, config, dtype)
    import finetune_smollm2 as smollm2  # Only this one needs Flax.

    strategy = rx.MirroredStrategy()
    model = smollm2.load_model(strategy, folder, smollm2.read_config(folder), dtype)
    return strategy.jit(model)(tokens)


folder = finetuning.fetch(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2")
tokens = np.array([finetuning.read_tokenizer(folder).encode(TEXT).ids])
with torch.no_grad():
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    want = reference(torch.tensor(tokens)).logits.numpy()

print(f"{tokens.size} tokens, logits up to {np.abs(want).max():.0f} in size")
for dtype in ("float32", "bfloat16"):
    got = np.asarray(our_logits(folder, tokens, dtype))
    same = np.sum(got.argmax(-1) == want.argmax(-1))
    print(f"{dtype}: largest difference {np.abs(got - want).max():.2g}, same top token at {same}")
