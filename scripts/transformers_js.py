"""Compare an ONNX export in transformers.js, in Node and in headless Chromium, with the same file in Python.

Usage: transformers_js.py FOLDER, for a decoder or an embedding model. Run it with `chromium` on the PATH, in a folder
where you have run `npm install @huggingface/transformers playwright-core`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from structsurgeon.data.sampling import generate
from structsurgeon.export.onnx.runtime import Exported
from structsurgeon.models.source import Source

TEXTS = ["Why is the sky blue?", "The library opens at nine on weekdays, and at ten on Saturdays."]
NEW_TOKENS = 30


def in_javascript(folder, task, given):
    command = ["node", Path(__file__).with_suffix(".mjs"), folder, task, json.dumps(given)]
    results = json.loads(subprocess.check_output(command, env=os.environ | {"CHROMIUM": shutil.which("chromium")}))
    for place, result in results.items():
        print(f"{place}: loaded in {result['loading']:.0f} ms and ran in {result['running']:.0f} ms")
        yield result["output"]


def main(folder):
    model, tokenizer = Exported.of(Source(folder)), AutoTokenizer.from_pretrained(folder)
    if "last_hidden_state" in model.names:
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
        expected = (model(**inputs)["last_hidden_state"] * inputs.attention_mask[..., None]).sum(1)
        for found in in_javascript(folder, "feature-extraction", TEXTS):
            print(f"  least cosine to Python's: {torch.cosine_similarity(torch.tensor(found), expected).min():.6f}")
        return
    given = prompt = TEXTS[0]
    if tokenizer.chat_template:
        given = [{"role": "user", "content": given}]
        prompt = tokenizer.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
    print(f"Python: {tokenizer.decode(generate(model, ids, NEW_TOKENS)[0, ids.shape[1] :])!r}")
    for found in in_javascript(folder, "text-generation", given):
        print(f"  {found[-1]['content'] if tokenizer.chat_template else found.removeprefix(prompt)!r}")


if __name__ == "__main__":
    main(sys.argv[1])
