"""Convert random Llamas at 4 bits, for what conversion costs. It needs Linux.

scaling.py TEXT depth            4 and 40 narrow blocks
scaling.py TEXT 8b [OPTIONS]     one block of Llama-3-8B's shape, and then what `inspect` foretells for all 32
"""

import sys
import tempfile
from pathlib import Path

import torch
from conversion import compare, cost, foretold
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

NARROW = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TEXT, KIND, *OPTIONS = sys.argv[1:]


def random_llama(folder, blocks, shape):
    """With a tiny vocabulary, so that the blocks are all that counts."""
    tokenizer = AutoTokenizer.from_pretrained("gpt2").train_new_from_iterator([Path(TEXT).read_text("utf-8")], 512)
    config = LlamaConfig(**shape, num_hidden_layers=blocks, vocab_size=512, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, "--data", TEXT, "--sample-share", "0"


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    if KIND == "depth":
        for blocks in (4, 40):
            given = random_llama(scratch / str(blocks), blocks, NARROW)
            found = cost(scratch / f"out-{blocks}", *given, "--calibration-tokens", "4096", "--stream")
            print(f"{blocks} blocks: {found}", flush=True)
    else:
        compare(scratch / "out", *random_llama(scratch / "block", 1, LARGE), "--stream", *OPTIONS)
        LlamaConfig(**LARGE, vocab_size=128256, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(
            scratch / "whole"
        )
        print(f"Llama-3-8B: {foretold(scratch / 'whole', '--data', TEXT)}")
