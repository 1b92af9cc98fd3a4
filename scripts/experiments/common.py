"""What the experiments share: options, the training loop, and a table of means and spreads over the seeds."""

import argparse
import statistics
import sys
import time
from collections import defaultdict

import torch


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a size for two CPU cores")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of the size's own")
    parser.add_argument("--batch", type=int, help="in place of the size's own")
    parser.add_argument("--device", default="cpu")
    return parser


def sized(parser, full, small):
    """The options, with the rest from one of the two sizes. Tensors are made on the device from here on."""
    options = parser.parse_args()
    for name, value in (small if options.small else full).items():
        if getattr(options, name, None) is None:
            setattr(options, name, value)
    if options.device != "cpu":
        torch.set_default_device(options.device)
    return options


def count(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def training(model, loss, steps, rate=3e-3):
    """After each step, the seconds spent on training so far and the gradient's norm before clipping.

    The rate is constant after a warm-up, so that runs can also be compared at an equal time. A parameter's `haste`,
    if it has one, multiplies its rate.
    """
    groups = defaultdict(list)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        groups[rate * getattr(parameter, "haste", 1)].append(parameter)
    optimizer = torch.optim.Adam([{"params": group, "lr": own} for own, group in groups.items()])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=steps // 20 + 1)
    seconds = 0.0
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss().backward()
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        yield seconds, norm


def draws(size, batch, seed):
    """Random indices that are the same for every model with this seed."""
    generator = torch.Generator("cpu").manual_seed(seed)
    while True:
        yield torch.randint(size, (batch,), generator=generator, device="cpu")


def compare(names, run, seeds):
    """For each name, `run(name, seed)` with each seed."""
    results = defaultdict(list)
    for seed in range(seeds):
        for name in names:
            torch.manual_seed(seed)
            results[name].append(run(name, seed))
            print(f"Done: {name}, seed {seed}", file=sys.stderr)
    return results


def print_table(title, results):
    """In Markdown. Each result is a dict of figures, and each cell their mean and standard deviation."""
    measures = list(dict.fromkeys(measure for runs in results.values() for measure in runs[0]))
    print(f"\n| {title} | {' | '.join(measures)} |\n|{'---|' * (1 + len(measures))}")
    for name, runs in results.items():
        cells = (_cell([run[measure] for run in runs if measure in run]) for measure in measures)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def mean(runs, measure):
    return statistics.fmean(run[measure] for run in runs)


def _cell(values):
    if len(set(values)) < 2:
        return "".join(f"{value:,}" if isinstance(value, int) else f"{value:.4g}" for value in values[:1])
    return f"{statistics.fmean(values):.4g} ± {torch.tensor(values, dtype=torch.float64).std():.2g}"
