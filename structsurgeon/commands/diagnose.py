"""`inspect --diagnose`: each mixer's own metrics, layer by layer."""

from typing import Any

import torch

from ..errors import UserError
from ..mixers import Butterfly
from ..models.source import Source
from ..nn.cores.quantized import Quantized
from ..nn.linear import StructuredLinear
from ..progress import progress
from ..recipes.recipe import Recipe
from ..surgery.insertion import CHILD, Insertion
from ..surgery.plan import matches_name


@torch.no_grad()
def diagnose(checkpoint: Source, recipe: Recipe) -> dict[str, Any]:
    """Of the recipe only `targets` and `exclude` count, as patterns for names."""
    checkpoint.record()
    mixers = []
    for name, module in checkpoint.model().float().named_modules():
        name = name.removesuffix(f".{CHILD}").removesuffix(".table")
        chosen = any(matches_name(name, pattern) for pattern in recipe.targets or ["*"])
        if not chosen or any(matches_name(name, pattern) for pattern in recipe.exclude):
            continue
        if isinstance(module, Insertion):
            mixers.append((name, CHILD, module.mixer))
        elif isinstance(module, StructuredLinear):
            has_own = isinstance(module.core, Quantized) and module.core.format.has_own_mixer
            own = Butterfly(module.in_features) if has_own else None
            sides = {"in": module.in_mixer, "core": own, "out": module.out_mixer}
            mixers += [(name, side, mixer) for side, mixer in sides.items() if mixer is not None]
    if not mixers:
        raise UserError(f"{checkpoint} has no mixer in the chosen layers. Here a pattern is a name suffix or a glob.")
    rows = []
    with progress("Diagnosing", sum(mixer.width**3 for *_, mixer in mixers)) as bar:
        for name, side, mixer in mixers:
            described = {"depth": getattr(mixer, "depth", 1), **mixer.describe()}
            rows.append({"name": name, "side": side, **described, "figures": mixer.diagnose()})
            bar.update(mixer.width**3)
    return {"checkpoint": checkpoint.name, "mixers": rows}
