"""A 4-layer network on DCT channels of CIFAR-10, with a mixer before each pointwise MLP.

The criteria, fixed beforehand: (1) under noise in the high frequencies, the mixer lowers the median number of sign
changes by at least 20%, and never raises a vector's by more than 5%; (2) the gradient norms' coefficient of variation
across depth is at least 10% below the dense baseline's; (3) clean accuracy is at most 1 point below that baseline's.
"""

import math
import tarfile
from pathlib import PurePosixPath

import numpy as np
import torch
from common import compare, count, draws, mean, parser_for, print_table, sized, training
from PIL import Image
from torch import nn

from structsurgeon.mixers import VarDim, diagnostics

PATCH, HIDDEN, NOISE = 8, 256, 0.5
WIDTH = 3 * PATCH**2


def read(archive):
    """(images, 16 patches, 192 channels from low to high frequency), and the names of the images' folders."""
    with tarfile.open(archive) as tar:
        files = [member for member in tar if member.name.lower().endswith((".jpg", ".jpeg", ".png"))]
        pixels = np.stack([Image.open(tar.extractfile(file)).convert("RGB") for file in files])
    patches = torch.tensor(pixels).float().unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(1, 2)
    k = torch.arange(PATCH)
    basis = nn.functional.normalize((math.pi * k[:, None] * (k + 0.5) / PATCH).cos())
    order = (k[:, None] + k).flatten().argsort(stable=True)
    channels = (basis @ patches @ basis.T).flatten(-2)[..., order].mT.flatten(-2)
    return channels, [PurePosixPath(file.name).parent.name for file in files]


class Depthwise(nn.Conv1d):
    """Along the patches, each channel alone."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)

    def forward(self, x):
        return super().forward(x.mT).mT


MIXERS = {
    "none": nn.Identity,
    "dense": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "dense, matched": lambda: nn.Linear(WIDTH, WIDTH, bias=False),  # Its MLP is narrower by as many parameters.
    "depthwise": Depthwise,
    "vardim": lambda: VarDim(WIDTH, gains=True),
    "vardim, unconstrained": lambda: VarDim(WIDTH, gains=True, constrained=False),
}


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        hidden = HIDDEN - WIDTH // 2 * (name == "dense, matched")
        self.mixer = MIXERS[name]()
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.mixer(x))


class Network(nn.Module):
    def __init__(self, name, patches, classes):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(patches, WIDTH))
        self.blocks = nn.Sequential(*(Block(name) for _ in range(4)))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, classes))

    def forward(self, x):
        return self.head(self.blocks(x + self.positions).mean(1))


@torch.no_grad()
def sign_ratios(model, x):
    """After over before: of the medians, as a mean over the mixers, and the largest for any one vector."""
    h, medians, worst = x + model.positions, [], []
    for block in model.blocks:
        before, after = (diagnostics.sign_changes(each).float() for each in (h, block.mixer(h)))
        medians.append(after.median() / before.median())
        worst.append((after / before.clamp_min(1)).max())
        h = block(h)
    return float(torch.stack(medians).mean()), float(max(worst))


def gradient_spread(model, x, labels):
    """The coefficient of variation of the four MLPs' gradient norms, as a mean over batches."""
    spreads = []
    for rows in torch.arange(len(x)).split(100):
        model.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        norms = torch.stack([nn.utils.get_total_norm(p.grad for p in block.mlp.parameters()) for block in model.blocks])
        spreads.append(norms.std() / norms.mean())
    return float(torch.stack(spreads).mean())


def main():
    parser = parser_for(__doc__)
    for name in ("train", "validation"):
        parser.add_argument(name, help="a tar archive of images, with a folder for each class")
    options = sized(parser, {"steps": 20000, "batch": 128}, {"steps": 800, "batch": 32})
    (train, train_names), (clean, names) = read(options.train), read(options.validation)
    classes = sorted({*train_names, *names})
    train_labels, labels = (torch.tensor([*map(classes.index, each)]) for each in (train_names, names))
    centre, scale = train.mean((0, 1)), train.std((0, 1)).sqrt()  # Half whitened, so that low frequencies still lead.
    scale *= ((train - centre) / scale).std()
    train, clean = (train - centre) / scale, (clean - centre) / scale
    torch.manual_seed(0)
    chosen = torch.randperm(len(clean))[:1000]
    clean, labels = clean[chosen], labels[chosen]
    noisy = clean + NOISE * torch.randn_like(clean) * (torch.arange(WIDTH) >= WIDTH // 2)

    def run(name, seed):
        model, batches = Network(name, train.shape[1], len(classes)), draws(len(train), options.batch, seed)

        def loss():
            rows = next(batches)
            return nn.functional.cross_entropy(model(train[rows]), train_labels[rows])

        untrained, _ = sign_ratios(model, noisy)
        *_, (seconds, _) = training(model, loss, options.steps, rate=1e-3)
        figures = dict(zip(("median sign changes", "most sign changes"), sign_ratios(model, noisy), strict=True))
        figures["median, untrained"] = untrained
        for suffix, x in (("", clean), (", noisy", noisy)):
            with torch.no_grad():
                figures[f"accuracy{suffix}"] = float((model(x).argmax(-1) == labels).float().mean())
            figures[f"gradient spread{suffix}"] = gradient_spread(model, x, labels)
        return {**figures, "parameters": count(model), "seconds": seconds}

    results = compare(MIXERS, run, options.seeds)
    print_table("Mixer", results)
    ours, dense = results["vardim"], results["dense, matched"]
    verdicts = [
        mean(ours, "median sign changes") <= 0.8 and max(each["most sign changes"] for each in ours) <= 1.05,
        mean(ours, "gradient spread") <= 0.9 * mean(dense, "gradient spread"),
        mean(ours, "accuracy") >= mean(dense, "accuracy") - 0.01,
    ]
    for number, met in enumerate(verdicts, 1):
        print(f"Criterion {number}: {'met' if met else 'not met'}")
    falsifiers = {
        "Loses over 2 points": mean(ours, "accuracy") < mean(dense, "accuracy") - 0.02,
        "No steadier under noise": mean(ours, "gradient spread, noisy") >= mean(dense, "gradient spread, noisy"),
    }
    for claim, holds in falsifiers.items():
        print(f"{claim}: {'yes' if holds else 'no'}")


if __name__ == "__main__":
    main()
