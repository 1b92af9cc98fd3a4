"""Quantize with llm-compressor's GPTQ, at its defaults, in the schemes of a checkpoint from `convert --runtime vllm`.

    python scripts/benchmarks/gptq.py ORIGINAL CHECKPOINT TEXT OUT

Run it in that tool's own environment. It calibrates on as many tokens as `convert` does.
"""

import json
import sys
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

original, checkpoint, text, out = sys.argv[1:]
config = json.loads(Path(checkpoint, "config.json").read_bytes())["quantization_config"]
scheme = "num_bits", "type", "symmetric", "strategy", "group_size"
groups = {
    name: {"targets": group["targets"], "weights": {key: group["weights"][key] for key in scheme}}
    for name, group in config["config_groups"].items()
}
model, tokenizer = (
    AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32),
    AutoTokenizer.from_pretrained(original),
)
ids = tokenizer(Path(text).read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
every = ids[: len(ids) // 512 * 512].view(-1, 512)
windows = every[torch.linspace(0, len(every) - 1, 48).long()]
oneshot(
    model=model,
    tokenizer=tokenizer,
    dataset=DataLoader([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows]),
    recipe=GPTQModifier(config_groups=groups, ignore=config["ignore"]),
    output_dir=out,
)
