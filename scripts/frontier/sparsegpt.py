"""Prune with llm-compressor's SparseGPT, at its defaults. Usage: sparsegpt.py FOLDER KEEP LAYER...

frontier.py runs this in that tool's own environment. FOLDER holds a model and its calibration windows.
"""

import sys
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import SparseGPTModifier
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

folder, keep, *names = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder)
for name in names:
    if isinstance(layer := model.get_submodule(name), Conv1D):  # It would pass these by.
        linear = torch.nn.Linear(*layer.weight.shape)
        linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
        model.set_submodule(name, linear)

windows = load_file(Path(folder, "windows.safetensors"))["windows"]
oneshot(
    model=model,
    tokenizer=AutoTokenizer.from_pretrained(folder),
    dataset=DataLoader([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows]),
    recipe=SparseGPTModifier(sparsity=1 - float(keep), targets=names),
)
weights = {name: model.get_submodule(name).weight.detach().cpu().contiguous() for name in names}
save_file(weights, Path(folder, "pruned.safetensors"))
