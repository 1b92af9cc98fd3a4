"""Time F, the unit of conversion cost: one forward pass of a dense causal model over 24,576 tokens."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
windows = torch.randint(model.config.vocab_size, (24, 1, 1024))
with torch.no_grad():
    model(windows[0])
    start = time.perf_counter()
    for ids in windows:
        model(ids, use_cache=False)
print(f"F = {time.perf_counter() - start:.1f} s")
