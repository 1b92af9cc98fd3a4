"""A Transformer that predicts the next character, with places for the experiments' layers."""

from pathlib import Path

import torch
from common import count, draws, parser_for, sized, training
from torch import nn

WIDTH, LENGTH, HEADS = 128, 128, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.into(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Triangular(nn.Module):
    """A learned lower triangular matrix along the sequence, which starts as the identity."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril())
        self.entries = nn.Parameter(torch.eye(LENGTH)[self.places])

    def forward(self, x):
        return x.new_zeros(LENGTH, LENGTH).masked_scatter(self.places, self.entries) @ x


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.norm, self.branch = nn.LayerNorm(WIDTH), nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, alphabet, layers):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(alphabet, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet))

    def forward(self, ids):
        return self.layers(0.1 * (self.embedding(ids) + self.positions))


class Text:
    """The last tenth is held out."""

    def __init__(self, file):
        text = Path(file).read_text(encoding="utf-8-sig")
        alphabet, ids = torch.tensor([*map(ord, text)]).unique(return_inverse=True)
        self.alphabet, cut = len(alphabet), len(ids) * 9 // 10
        if len(ids) - cut <= LENGTH:
            raise SystemExit(f"{file} is too short: a tenth of it must have over {LENGTH} characters.")
        self.train, self.held_out = ids[:cut].unfold(0, LENGTH + 1, 1), ids[cut:].unfold(0, LENGTH + 1, LENGTH)

    def fit(self, model, options, seed):
        """Train, and give the figures that both experiments on text report."""
        batches = draws(len(self.train), options.batch, seed)
        steps = training(model, lambda: scores(model, self.train[next(batches)])[0], options.steps)
        seconds, norms = zip(*steps, strict=True)
        with torch.no_grad():
            windows = self.held_out[:: max(1, len(self.held_out) // options.windows)]
            parts = [len(rows) * torch.stack(scores(model, rows)) for rows in windows.split(32)]
        loss, accuracy = (sum(parts) / len(windows)).tolist()
        norms = torch.tensor(norms[len(norms) // 10 :])
        return {
            "loss": loss,
            "accuracy": accuracy,
            "gradient norm variance": float(norms.var(correction=0)),
            "its coefficient of variation": float(norms.std(correction=0) / norms.mean()),
            "parameters": count(model),
            "tokens a second": options.steps * options.batch * LENGTH / seconds[-1],
        }


def options_and_text(description, small):
    """Both experiments on text have one full size, and each its own `small` one."""
    parser = parser_for(description)
    parser.add_argument("text", help="such as Tiny Shakespeare")
    options = sized(parser, {"steps": 5000, "batch": 64, "windows": 1000}, small)
    return options, Text(options.text)


def scores(model, windows):
    logits, labels = model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
    return nn.functional.cross_entropy(logits, labels), (logits.argmax(-1) == labels).float().mean()
