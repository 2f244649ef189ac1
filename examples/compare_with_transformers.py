"""Compares gpt2.py's logits with those of `transformers`, which needs PyTorch.

python examples/compare_with_transformers.py [MODEL]
"""

import sys

import gpt2
import numpy as np
import torch
import transformers

TEXT = (
    "A strategy decides where replicas run and where variables live. The step function sees one "
    "replica's rows, and the optimizer adds up the gradients, so the result is that of one device."
)

folder = gpt2.fetch(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2")
config, tokenizer, weights = gpt2.load(folder)
tokens = np.array([tokenizer.encode(TEXT).ids])
with torch.no_grad():
    want = transformers.GPT2LMHeadModel.from_pretrained(folder)(torch.tensor(tokens)).logits.numpy()

print(f"{tokens.size} tokens, logits up to {np.abs(want).max():.0f} in size")
for dtype in ("float32", "bfloat16"):
    got = np.asarray(gpt2.logits(weights, tokens, config, dtype))
    same = np.sum(got.argmax(-1) == want.argmax(-1))
    print(f"{dtype}: largest difference {np.abs(got - want).max():.2g}, same top token at {same}")
