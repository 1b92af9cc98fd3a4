"""Decide where `--insert` puts its mixers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ..errors import UserError
from ..models.slots import Projection
from ..models.walk import ancestors, find_exits, find_projections
from ..recipes.recipe import BEFORE_MLP, Recipe
from ..registry import MIXERS
from .insertion import Insertion, find_attention, insertion_of
from .plan import Skipped, require_matches, why_not_chosen

_DEPTH = 8


class Sites(NamedTuple):
    insertions: dict[str, Insertion]  # by the name of the host
    skipped: list[Skipped]


def plan_insertions(model: nn.Module, recipe: Recipe) -> Sites:
    """One insertion for each MLP, or each attention and MLP, of which the recipe's patterns choose a projection."""
    projections = find_projections(model)
    require_matches(projections, recipe)
    parts = defaultdict(list)
    for projection in projections:
        if projection.block and projection.role and (projection.role == "mlp" or recipe.insert != BEFORE_MLP):
            parts[projection.block, projection.role].append(projection)
    mixer, sites = MIXERS[recipe.mixer], Sites({}, [])
    for (block, role), members in parts.items():
        if role == "attention":
            members = _self_attention(model, members)
        if all(why_not_chosen(member, recipe) for member in members):
            continue
        if any("expert" in name for name, _ in model.get_submodule(block).named_parameters()) and role == "mlp":
            host, reason = None, "its MLP is a mixture of experts"
        elif recipe.insert == BEFORE_MLP:
            host, reason = _entrance(model, members), "its MLP has no single entrance"
        elif find_attention(model.get_submodule(block)) is None:
            host, reason = None, "it has no attention to take the padding and the cache from"
        else:
            host, reason = next(reversed(find_exits(members)), None), f"its {role} has no output projection"
        if host is None:
            sites.skipped.append(Skipped(block, sum(member.weight.numel() for member in members), reason))
            continue
        weight = members[0].weight
        along = None if recipe.insert == BEFORE_MLP else mixer.along_sequence
        size = weight.shape[1] if along is None else next(m.weight.shape[0] for m in members if m.name == host)
        added = mixer.near_identity(size, recipe.depth or _DEPTH) if along is None else along.for_insertion(size)
        sites.insertions[host] = insertion_of(added).to(weight.device, weight.dtype)
    if not sites.insertions:
        cause = f"{sites.skipped[0].name}: {sites.skipped[0].reason}" if sites.skipped else "no block was chosen"
        raise UserError(f"There is no place for --insert {recipe.insert} ({cause}).")
    return sites


def _self_attention(model: nn.Module, members: list[Projection]) -> list[Projection]:
    """Leave out the cross-attention that may follow it in the same block."""
    attention = find_attention(model.get_submodule(members[0].block or ""))
    inside = set() if attention is None else set(attention.modules())
    return [member for member in members if member.module in inside] or members


def _entrance(model: nn.Module, members: Sequence[Projection]) -> str | None:
    """The MLP's first projection or, where a gate shares its input, the module that holds the two."""
    entries = [member.name for member in members if member.weight.shape == members[0].weight.shape]
    if len(entries) == len(members):  # All are square, and the last is the way out.
        entries = entries[:-1]
    if len(entries) < 2:
        return entries[0] if entries else None
    holder = [name for name in ancestors(entries[0]) if all(entry.startswith(f"{name}.") for entry in entries)][-1]
    inside = holder != members[0].block and not isinstance(model.get_submodule(holder), nn.ModuleList)
    return holder if inside else None
