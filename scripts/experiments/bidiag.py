"""A 2-layer Transformer with the bidiagonal mixer as each MLP's square input projection, or in place of attention.

Success is an equal or better validation accuracy than the dense layer's, with fewer parameters and a steadier gradient.
"""

from itertools import pairwise

import torch
from characters import LENGTH, WIDTH, Attention, Residual, Transformer, Triangular, options_and_text
from common import compare, count, print_table
from torch import nn

from structsurgeon.mixers import Bidiag, diagnostics

DEPTH = 8


class CausalBidiag(nn.Module):
    """Along the sequence. The upper factors would look ahead, so they are held at the identity."""

    def __init__(self):
        super().__init__()
        self.mixer = faster(Bidiag(LENGTH, DEPTH))
        self.mixer.upper.requires_grad_(False).fill_(-torch.inf)

    def forward(self, x):
        return self.mixer(x.mT).mT


def linear(*widths):
    return nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in pairwise(widths)))


def faster(mixer):
    """Near zero, softplus makes a coefficient move a hundred times slower than an unconstrained one."""
    mixer.lower.haste = mixer.upper.haste = 10
    return mixer


SIZE = count(Bidiag(WIDTH, DEPTH))
NARROW = round((SIZE + WIDTH**2) / (2 * WIDTH))  # An MLP this wide has the parameters of one with the mixer.
PROJECTIONS = {
    "none": nn.Identity,
    "dense": lambda: linear(WIDTH, WIDTH),
    "dense, matched": lambda: linear(WIDTH, NARROW),
    "low rank, matched": lambda: linear(WIDTH, round(SIZE / (2 * WIDTH)), WIDTH),
    "bidiag": lambda: Bidiag(WIDTH, DEPTH),
    "bidiag, faster": lambda: faster(Bidiag(WIDTH, DEPTH)),
    "bidiag, barycentric": lambda: Bidiag(WIDTH, DEPTH, init="barycentric"),
    "bidiag, unconstrained": lambda: Bidiag(WIDTH, DEPTH, constrained=False),
}
ALONG_SEQUENCE = {"sequence: dense triangular": Triangular, "sequence: bidiag": CausalBidiag}


def build(name, alphabet):
    """The model, and its layers under study."""
    layers, studied = [], []
    for _ in range(2):
        mixing, projection = ALONG_SEQUENCE.get(name, Attention)(), PROJECTIONS.get(name, PROJECTIONS["dense"])()
        hidden = NARROW if name == "dense, matched" else WIDTH
        layers += [Residual(mixing), Residual(projection, nn.GELU(), nn.Linear(hidden, WIDTH))]
        studied.append(mixing if name in ALONG_SEQUENCE else projection)
    return Transformer(alphabet, layers), studied


@torch.no_grad()
def largest_singular_values(layers):
    return torch.stack([diagnostics.singular_values(layer(torch.eye(WIDTH)))[0] for layer in layers])


def main():
    options, text = options_and_text(__doc__, small={"steps": 600, "batch": 8, "windows": 200})

    def run(name, seed):
        model, studied = build(name, text.alphabet)
        before = largest_singular_values(studied)
        figures = text.fit(model, options, seed)
        growth = float((largest_singular_values(studied) / before).mean())
        # Each parameter of these layers is one multiply-add for each vector.
        return {**figures, "growth of the largest singular value": growth, "FLOPs, one layer": 2 * count(studied[0])}

    print_table("Layer", compare([*PROJECTIONS, *ALONG_SEQUENCE], run, options.seeds))


if __name__ == "__main__":
    main()
