"""Suggest a `keep` for each block, from what each converted block alone costs the original on some data.

A block's divergence falls about as exp(-SLOPE * keep). The sum is then least, for the same values in all, where every
block has the same divergence per value. Tune on data that you will not measure on.
"""

import argparse
from collections import defaultdict

import torch

from structsurgeon import StructuredLinear
from structsurgeon.checkpoint.source import Source
from structsurgeon.data.calibration import make_split, shuffled
from structsurgeon.data.reading import read_corpus
from structsurgeon.data.tasks import task_for
from structsurgeon.jobs.sensitivity import costs_alone
from structsurgeon.summary import table
from structsurgeon.surgery.walk import enclosing_block

SLOPE, LARGEST_SHIFT = 8.0, 0.15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    torch.manual_seed(0)
    source, corpus = Source(options.checkpoint), read_corpus(options.data)
    original, blocks = source.original(None).model("cpu").float(), defaultdict(dict)
    for name, layer in source.model("cpu").float().named_modules():
        if isinstance(layer, StructuredLinear):
            blocks[enclosing_block(original, name) or name][name] = layer
    task = task_for(original, source.processor(), corpus)
    task.needs_labels = False
    batches = make_split(task, corpus.name, shuffled(task.examples(corpus)), options.tokens, size=512).batches

    costs = costs_alone(original, list(blocks.values()), task, batches)
    sizes = torch.tensor([sum(x.in_features * x.out_features for x in each.values()) for each in blocks.values()])
    kept = torch.tensor([sum(x.weight_values for x in each.values()) for each in blocks.values()]) / sizes

    def centred(shifts):
        return shifts - (shifts * sizes).sum() / sizes.sum()

    suggested = kept + centred(
        centred((costs.clamp_min(1e-9) / sizes).log() / SLOPE).clamp(-LARGEST_SHIFT, LARGEST_SHIFT)
    )
    rows = zip(blocks, costs, kept, suggested, strict=True)
    cells = [[name, f"{cost:.5f}", f"{old:.3f}", f"{new:.3f}"] for name, cost, old, new in rows]
    print(table([["Block", "Divergence", "Kept", "Suggested"], *cells]))


if __name__ == "__main__":
    main()
