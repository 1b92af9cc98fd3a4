"""Recurrences with 256 states on the Adding Problem and sequential MNIST.

Success is a lower validation loss at equal FLOPs, faster convergence, or the same accuracy with at most half of the
mixing parameters. A linear recurrence cannot multiply a value by its marker, so every model has the same small MLP
before the recurrence and another after it.
"""

import gzip
import math
from pathlib import Path

import numpy as np
import torch
from common import compare, count, draws, parser_for, print_table, sized, training
from torch import nn

from structsurgeon.mixers import CapacitanceRecurrence, diagnostics

STATES, FEATURES = 256, 32


class LinearRecurrence(nn.Module):
    """h[t] = (1 - alpha) h[t-1] + alpha (A h[t-1] + B x[t]), with alphas that start as the capacitance layer's do.

    A is dense, or with `local` joins each state to itself and to its two neighbours each way around a ring.
    """

    def __init__(self, width, local=False):
        super().__init__()
        self.width, self.drive = width, nn.Linear(FEATURES, width, bias=False)
        neighbours = (torch.arange(width)[:, None] + torch.arange(-2, 3)) % width
        self.register_buffer("columns", neighbours if local else torch.arange(width).repeat(width, 1))
        self.links = nn.Parameter(0.3 * torch.randn(self.columns.shape))
        self.rates = nn.Parameter(torch.logspace(-1, -8, width, base=2).logit())

    def flops(self):
        return 2 * count(self)

    def last_state(self, x):
        links = x.new_zeros(self.width, self.width).scatter(1, self.columns, self.links)
        alpha = self.rates.sigmoid()
        step = (torch.diag(1 - alpha) + alpha[:, None] * links / math.sqrt(self.columns.shape[1])).T
        h = x.new_zeros(len(x), self.width)
        for drive in (alpha * self.drive(x)).unbind(1):
            h = torch.addmm(drive, h, step)
        return h


class Capacitive(CapacitanceRecurrence):
    def __init__(self, **graph):
        super().__init__(FEATURES, STATES, fan_out=STATES // FEATURES, **graph)

    def flops(self):
        return 2 * (FEATURES + 1) * STATES

    def last_state(self, x):
        """K is solved for once, and not for each token."""
        drives = x @ self.drive(torch.eye(FEATURES))
        keeps = nn.functional.logsigmoid(-self.rates) * torch.arange(x.shape[1]).flip(0)[:, None]
        return (drives.tanh() * (self.rates.sigmoid() * keeps.exp())).sum(1)


class Uncoupled(Capacitive):
    """C = I, which leaves the sparse B and the leaky states."""

    def __init__(self):
        super().__init__()
        self.coupling.requires_grad_(False).mix = lambda x: x

    def flops(self):
        return 2 * count(self)


def matched_width():
    size = count(Capacitive())
    return min(range(1, STATES), key=lambda width: abs(width * (width + FEATURES + 1) - size))


RECURRENCES = {
    "dense": lambda: LinearRecurrence(STATES),
    "dense, matched": lambda: LinearRecurrence(matched_width()),
    "local": lambda: LinearRecurrence(STATES, local=True),
    "capacitance, unequal": Capacitive,
    "capacitance, equal": lambda: Capacitive(groups=1, disorder=0.0),
    "no coupling": Uncoupled,
}


class Network(nn.Module):
    def __init__(self, name, inputs, outputs):
        super().__init__()
        self.into, self.recurrence = nn.Sequential(nn.Linear(inputs, FEATURES), nn.GELU()), RECURRENCES[name]()
        width = self.recurrence.width
        # The states' scales differ widely between the models, and running averages would favour some.
        norm = nn.BatchNorm1d(width, eps=1e-12, track_running_stats=False)
        self.head = nn.Sequential(norm, nn.Linear(width, 64), nn.GELU(), nn.Linear(64, outputs))

    def states(self, x):
        return self.recurrence.last_state(self.into(x))

    def forward(self, x):
        return self.head(self.states(x))


def adding_problem(examples, length):
    """The target is the sum of the two marked values, one from each half."""
    values, half = torch.rand(examples, length), length // 2
    marks = torch.zeros_like(values).scatter_(1, torch.randint(half, (examples, 2)) + torch.tensor([0, half]), 1.0)
    return torch.stack([values, marks], -1), (values * marks).sum(1, keepdim=True)


def sequential_mnist(images, labels, pool):
    def read(file, header):
        return torch.tensor(np.frombuffer(gzip.decompress(Path(file).read_bytes()), np.uint8, offset=header))

    pixels = nn.functional.avg_pool2d(read(images, 16).view(-1, 28, 28) / 255, pool)
    return pixels.flatten(1)[..., None], read(labels, 8).long()


def study(title, x, y, options):
    """The last tenth, up to 1,000 examples, is held out."""
    held, classifies = min(len(x) // 10, 1000), not y.is_floating_point()
    criterion = nn.functional.cross_entropy if classifies else nn.functional.mse_loss

    @torch.no_grad()
    def validate(model):
        states = torch.cat([model.states(rows) for rows in x[-held:].split(100)])
        outputs = model.head(states)
        accuracy = {"accuracy": float((outputs.argmax(-1) == y[-held:]).float().mean())} if classifies else {}
        correlation = diagnostics.node_correlation((states - states.mean(0)).T)
        return {"loss": float(criterion(outputs, y[-held:])), **accuracy, "correlation of nodes": correlation}

    def run(name, seed):
        model = Network(name, x.shape[-1], 10 if classifies else 1)
        batches, recurrence = draws(len(x) - held, options.batch, seed), model.recurrence
        curve, moments = [], {math.ceil(options.steps / 2**halvings) for halvings in range(7)}

        def loss():
            rows = next(batches)
            penalty = recurrence.penalty() if isinstance(recurrence, Capacitive) else 0
            return criterion(model(x[rows]), y[rows]) + penalty

        for step, (seconds, _) in enumerate(training(model, loss, options.steps), 1):
            if step in moments:
                figures = validate(model)
                curve.append((seconds, figures["loss"]))
        with torch.no_grad():
            rank = diagnostics.effective_rank(recurrence.drive(torch.eye(FEATURES)))
        costs = {"mixing parameters": count(recurrence), "FLOPs a token": recurrence.flops(), "seconds": seconds}
        return {**figures, "loss at half of the steps": curve[-2:][0][1], "rank of K": rank, **costs, "curve": curve}

    results = compare(RECURRENCES, run, options.seeds)
    every = [figures for runs in results.values() for figures in runs]
    budget = max(min(figures["seconds"] for figures in every), *(figures["curve"][0][0] for figures in every))
    for figures in every:
        figures["loss at equal time"] = float(np.interp(budget, *zip(*figures.pop("curve"), strict=True)))
    print_table(title, results)


def main():
    parser = parser_for(__doc__)
    for name in ("images", "labels"):
        parser.add_argument(name, help="MNIST's gzipped IDX file")
    full = {"steps": 10000, "batch": 128, "length": 400, "pool": 1, "examples": 100_000}
    options = sized(parser, full, {"steps": 400, "batch": 32, "length": 100, "pool": 2, "examples": 10_000})
    digits = sequential_mnist(options.images, options.labels, options.pool)
    torch.manual_seed(0)
    study("Adding Problem", *adding_problem(options.examples, options.length), options)
    study("Sequential MNIST", *digits, options)


if __name__ == "__main__":
    main()
