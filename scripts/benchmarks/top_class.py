"""How often a converted image classifier gives its original's top class. It uses none of the product's metrics.

python scripts/benchmarks/top_class.py IMAGES ORIGINAL [CHECKPOINT...] --logits FILE
"""

import argparse
import time
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.stats import binomtest
from transformers import AutoImageProcessor, AutoModelForImageClassification

from structsurgeon.kernels.linalg import fast_matmul


@torch.no_grad()
def logits_of(name, processor, files):
    model, logits = AutoModelForImageClassification.from_pretrained(name), []
    for start in range(0, len(files), 4):
        images = [Image.open(file).convert("RGB") for file in files[start : start + 4]]
        with fast_matmul(exact=True):
            logits.append(model(**processor(images, return_tensors="pt")).logits)
    return torch.cat(logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with a folder for each class")
    parser.add_argument("original")
    parser.add_argument("checkpoints", nargs="*")
    parser.add_argument("--logits", type=Path, required=True, help="keeps the original's outputs for the next run")
    options = parser.parse_args()
    files, processor = sorted(options.images.glob("*/*")), AutoImageProcessor.from_pretrained(options.original)
    if not options.logits.exists():
        save_file({"logits": logits_of(options.original, processor, files)}, options.logits)
    expected = load_file(options.logits)["logits"].log_softmax(1)
    for name in options.checkpoints:
        start = time.process_time()
        found = logits_of(name, processor, files).log_softmax(1)
        test = binomtest(int((found.argmax(1) == expected.argmax(1)).sum()), len(files))
        low, high = test.proportion_ci(method="wilson")
        divergence = (expected.exp() * (expected - found)).sum(1).mean()
        print(
            f"{name}: the same top class for {test.statistic:.1%} of {len(files)} images ({low:.1%} to {high:.1%}), "
            f"divergence {divergence:.4f}, {time.process_time() - start:.0f} core-seconds"
        )


if __name__ == "__main__":
    main()
