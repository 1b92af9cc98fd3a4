"""A 6-layer Transformer with a causal mixer after each block.

Success is a reconstruction near machine precision, much less activation memory, and a perplexity no worse than that of
the learned triangular mixer. A reversal of the sequence would look ahead, so the fixed permutation is of the channels.
"""

import math
import timeit
from functools import partial

import torch
from characters import LENGTH, WIDTH, Attention, Residual, Transformer, Triangular, options_and_text, scores
from common import compare, count, print_table
from torch import nn

from structsurgeon.mixers import Reversible, Sprugnoli, SprugnoliSequence, diagnostics

SIZE = count(SprugnoliSequence(WIDTH, groups=WIDTH))
LENGTHS = 128, 512, 2048, 8192


class Banded(nn.Module):
    """For each channel a lower triangular Toeplitz matrix, with as many diagonals as the parameters allow."""

    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.eye(SIZE // WIDTH)[-1].repeat(WIDTH, 1, 1))

    def forward(self, x):
        padded = nn.functional.pad(x.mT, (self.taps.shape[-1] - 1, 0))
        return nn.functional.conv1d(padded, self.taps, groups=WIDTH).mT


class Reversal(nn.Module):
    def forward(self, x):
        return x.flip(-1)


class Coupling(nn.Module):
    """(a, b) -> (a, f(a) - b): additive coupling, with the sign that makes it its own inverse."""

    is_involution = True

    def __init__(self):
        super().__init__()
        half, hidden = WIDTH // 2, SIZE // WIDTH
        self.f = nn.Sequential(nn.Linear(half, hidden, bias=False), nn.GELU(), nn.Linear(hidden, half, bias=False))

    def forward(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a, self.f(a) - b], -1)


MIXERS = {
    "none": nn.Identity,
    "triangular": Triangular,
    "triangular, matched": Banded,
    "permutation": Reversal,
    "coupling, matched": lambda: Reversible(Coupling()),
    "sprugnoli, sequence": lambda: Reversible(SprugnoliSequence(WIDTH, groups=WIDTH)),
    "sprugnoli, from identity": lambda: SprugnoliSequence(WIDTH, groups=WIDTH, from_identity=True),
    "sprugnoli, channels": lambda: Reversible(Sprugnoli(WIDTH, groups=4)),
}


def build(name, alphabet):
    """The model, and its mixers."""
    layers, mixers = [], [MIXERS[name]() for _ in range(6)]
    for mixer in mixers:
        mlp = Residual(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        layers += [Residual(Attention()), mlp, mixer]
    return Transformer(alphabet, layers), mixers


def activation_bytes(model, forward):
    """What the forward pass keeps for the backward pass, which is the peak but for one layer's work."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


@torch.no_grad()
def at_length(length):
    """One T for all channels. The mixer's time on one token is that of its coefficients, which end after 128."""
    mixer, x = SprugnoliSequence(WIDTH), torch.randn(length, WIDTH)
    for parameter in mixer.parameters():
        parameter.normal_(0, 0.3)
    dense = torch.randn(length, length).tril()

    def milliseconds(work):
        return 1e3 * min(timeit.repeat(lambda: work().sum().item(), number=1, repeat=5))

    return {
        "coefficients, ms": milliseconds(lambda: mixer(x[:1])),
        "whole mixer, ms": milliseconds(lambda: mixer(x)),
        "a dense T, ms": milliseconds(lambda: dense @ x),
        "reconstruction error": diagnostics.reconstruction_error(mixer, x),
    }


def stacked(depth):
    """Mixers alone. In the Transformer, the blocks between them keep their activations whatever the mixers do."""
    mixers = [SprugnoliSequence(WIDTH, groups=WIDTH) for _ in range(depth)]
    stacks = {"reversible": Reversible(*mixers), "triangular": nn.Sequential(*(Triangular() for _ in mixers))}
    x = torch.randn(4, LENGTH, WIDTH, requires_grad=True)
    return {f"{name}, MB": activation_bytes(stack, partial(stack, x)) / 1e6 for name, stack in stacks.items()}


def main():
    options, text = options_and_text(__doc__, small={"steps": 300, "batch": 4, "windows": 100})

    def run(name, seed):
        model, mixers = build(name, text.alphabet)
        figures = text.fit(model, options, seed)
        figures = {"perplexity": math.exp(figures.pop("loss")), **figures}
        figures["activations, MB"] = activation_bytes(model, lambda: scores(model, text.train[: options.batch])) / 1e6
        if isinstance(mixers[0], Reversible):
            x = torch.randn(4, *model.positions.shape)
            figures["reconstruction error"] = max(diagnostics.reconstruction_error(mixer, x) for mixer in mixers)
        return figures

    print_table("Mixer", compare(MIXERS, run, options.seeds))
    print_table("Mixers in a stack", compare((1, 6, 24), lambda depth, _: stacked(depth), 1))
    print_table("Length", compare(LENGTHS, lambda length, _: at_length(length), options.seeds))


if __name__ == "__main__":
    main()
