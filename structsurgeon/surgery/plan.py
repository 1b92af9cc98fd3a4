"""Decide what a recipe replaces. Only shapes are read, so a model on the meta device will do."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..cores import CORES
from ..errors import UserError, suggest
from ..fitting.projection import outline
from ..layer import StructuredLinear
from ..mixers import MIXERS
from ..recipe import Recipe, Rule
from ..structure import WIDEST
from .walk import ATTENTION_OUTPUT, ROLES, Projection, find_projections

_LEAST_WIDTH = 8


class Target(NamedTuple):
    projection: Projection
    rule: Rule | None  # the first that matches it
    recipe: Recipe  # under that rule
    budget: int  # values, for the mixers and the core together
    outline: StructuredLinear  # on the meta device, with the mixers at their least depth


class Skipped(NamedTuple):
    name: str
    values: int
    reason: str


class Plan(NamedTuple):
    targets: list[Target]
    skipped: list[Skipped]


def make_plan(model: nn.Module, recipe: Recipe) -> Plan:
    projections = find_projections(model)
    require_matches(projections, recipe)
    targets, skipped, refused = [], [], []
    for projection in projections:
        name, size = projection.name, projection.weight.numel()
        if reason := why_not_chosen(projection, recipe):
            skipped.append(Skipped(name, size, reason))
            continue
        rules = (each for each in recipe.rules if _matches_any(projection, each.targets))
        own = recipe.under(rule := next(rules, None))
        budget, layer = _outline(projection, own)
        reason = _why_unfit(projection)
        if layer is None or reason:
            reason = reason or f"--keep {own.keep} leaves too few values for this mixer and core"
            refused.append(Skipped(name, size, reason))
        else:
            targets.append(Target(projection, rule, own, budget, layer))
    if not targets:
        first = next(iter(refused or skipped), None)
        cause = "the model has no Linear or Conv1D layers" if first is None else f"{first.name}: {first.reason}"
        raise UserError(f"Nothing is left to replace ({cause}).")
    return Plan(targets, [*skipped, *refused, *_other_matrices(model, projections)])


def fits(projection: Projection, recipe: Recipe) -> bool:
    """Whether the recipe's `keep` leaves room for its mixer and core."""
    return _outline(projection, recipe)[1] is not None


def _outline(projection: Projection, recipe: Recipe) -> tuple[int, StructuredLinear | None]:
    (out_features, in_features), budget = projection.weight.shape, int(recipe.keep * projection.weight.numel())
    mixer, core = MIXERS.get(recipe.mixer), CORES[recipe.core]
    return budget, outline(in_features, out_features, mixer, core, budget, recipe.spending)


def require_matches(projections: Sequence[Projection], recipe: Recipe) -> None:
    ruled = (("The recipe's pattern", rule.targets) for rule in recipe.rules)
    for rule in recipe.rules if not recipe.targets else ():
        found = [projection for projection in projections if _matches_any(projection, rule.targets)]
        if found and not any(projection.block for projection in found):
            raise UserError(
                f"The rule for {found[0].name} has no effect: name that layer in the recipe's `targets` too."
            )
    for option, patterns in (("--targets", recipe.targets), ("--exclude", recipe.exclude), *ruled):
        for pattern in patterns:
            if not any(_matches(projection, pattern) for projection in projections):
                parts = [projection.name.split(".") for projection in projections]
                names = [".".join(part[-length:]) for part in parts for length in (1, 2, len(part))]
                hint = (
                    suggest(pattern, [*names, *ROLES, ATTENTION_OUTPUT]) or " `structsurgeon inspect` lists the layers."
                )
                raise UserError(f"{option} {pattern!r} matches no layer.{hint}")


def why_not_chosen(projection: Projection, recipe: Recipe) -> str | None:
    if _matches_any(projection, recipe.exclude):
        return "matched by --exclude"
    if recipe.targets:
        return None if _matches_any(projection, recipe.targets) else "not among --targets"
    if projection.block is None:
        return _why_unfit(projection) or "outside the repeated blocks"
    return None


def _matches_any(projection: Projection, patterns: Sequence[str]) -> bool:
    return any(_matches(projection, pattern) for pattern in patterns)


def _matches(projection: Projection, pattern: str) -> bool:
    if pattern == ATTENTION_OUTPUT:
        return projection.role == "attention" and projection.is_exit
    return projection.role == pattern if pattern in ROLES else matches_name(projection.name, pattern)


def matches_name(name: str, pattern: str) -> bool:
    # The leading dot lets `*.h.5.*` match in a base model too, whose names start at `h`.
    return any(fnmatchcase(f".{name}", glob) for glob in (pattern, f"*.{pattern}"))


def _why_unfit(projection: Projection) -> str | None:
    if projection.tied:
        return "its weight is tied to another layer's"
    if not _is_plain(projection.module):
        return f"{type(projection.module).__name__} does more than a Linear does"
    if max(projection.weight.shape) > WIDEST:
        return f"wider than {WIDEST:,} channels"
    if min(projection.weight.shape) < _LEAST_WIDTH:
        return f"narrower than {_LEAST_WIDTH} channels"
    return None


def _is_plain(module: nn.Module) -> bool:
    """A subclass with a forward pass of its own is tried on small stand-in weights."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    x, weight, bias = 100 * torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    tensors = {"weight": weight, **({} if module.bias is None else {"bias": bias[0]})}
    try:
        found = torch.func.functional_call(module, tensors, x, strict=True)
        return torch.allclose(found, nn.functional.linear(x, *tensors.values()), rtol=1e-4, atol=1)
    except (RuntimeError, TypeError, ValueError):
        return False


def _other_matrices(model: nn.Module, projections: Sequence[Projection]) -> Iterator[Skipped]:
    """Every remaining parameter with two axes or more, so that nothing large is passed over in silence."""
    known = {id(projection.module.weight) for projection in projections}
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim < 2 or id(parameter) in known:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Embedding):
            reason = "an embedding table"
        elif isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            reason = "a convolution"
        elif parameter.ndim == 3 and "expert" in name:
            reason = "fused experts, held as one 3-D parameter"
        else:
            reason = "a bare parameter, not a Linear or Conv1D"
        yield Skipped(name.removesuffix(".weight"), parameter.numel(), reason)
