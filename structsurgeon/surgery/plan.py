"""Decide what a recipe replaces. Only shapes are read, so a model on the meta device will do."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError, suggest
from ..models.experts import is_fused
from ..models.slots import CONVOLUTIONS, EXPERTS, EmbeddingSlot, Slot
from ..models.walk import ATTENTION_OUTPUT, EMBEDDINGS, HEAD, PATTERNS, ROLES, find_slots
from ..nn.cores.base import Factorization
from ..nn.cores.quantized import core_of
from ..nn.embedding import EmbeddingMatrix
from ..nn.linear import StructuredLinear
from ..recipes.recipe import NO_MIXER, PLAIN_FORMAT, RUNTIME_BITS, Recipe, Rule
from ..registry import CORES, FORMATS, MIXERS, RUNTIME_FORMATS, WIDEST
from ..solvers.budget import Budget
from .runtime import Runtime

_LEAST_WIDTH, _LEAST_EMBEDDING_WIDTH = 8, 16
_WORDS = (CONVOLUTIONS, EXPERTS)


class Target(NamedTuple):
    slot: Slot
    rule: Rule | None  # the first that matches it
    recipe: Recipe  # for that rule
    budget: Budget  # for the mixers and the core together
    skeleton: Factorization  # on the meta device, with the mixers at their least depth
    mean_row: Callable[[], Tensor] | None = None  # what is taken out of an embedding, if not its own mean
    scales_head: bool = False

    @property
    def pool(self) -> Rule | None:
        """Only targets of one pool trade. Parameters stay under their rule, and bytes only if it gives `bits`."""
        return self.rule if self.rule and (self.rule.bits or not self.recipe.quantizes) else None

    def empty_layer(self) -> StructuredLinear:
        """Of the size that the fit will have, on the meta device."""
        core, bias = self.skeleton.core, self.slot.bias
        if isinstance(self.slot, EmbeddingSlot):
            return EmbeddingMatrix(core, None, torch.empty(core.in_features, device="meta")).to(self.budget.dtype)
        return StructuredLinear(*self.skeleton, None if bias is None else bias.to("meta")).to(self.budget.dtype)

    @property
    def block(self) -> str:
        return self.slot.block or self.slot.name


class Skipped(NamedTuple):
    name: str
    values: int
    reason: str


class Plan(NamedTuple):
    recipe: Recipe
    targets: list[Target]
    skipped: list[Skipped]
    runtime: Runtime | None = None

    @property
    def key(self) -> Any:
        """For a cache: all that decides the fit, beside the model and the data."""
        if self.runtime is None:
            return self.recipe
        return self.recipe, [(self.runtime.fused(each.slot), each.budget.amount) for each in self.targets]

    def within(self, block: str) -> list[Target]:
        return [target for target in self.targets if target.block == block]

    def empty_layers(self) -> dict[str, StructuredLinear]:
        return {target.slot.name: target.empty_layer() for target in self.targets}

    def replacements(self, layers: Mapping[str, StructuredLinear]) -> dict[str, nn.Module]:
        """The modules to swap in, given a layer for each target."""
        each = (target.slot.replacements(layers[target.slot.name]) for target in self.targets)
        return {name: module for modules in each for name, module in modules.items()}


def make_plan(model: nn.Module, recipe: Recipe, runtime: Runtime | None = None) -> Plan:
    slots = find_slots(model, embeddings=recipe.quantizes)
    require_matches(slots, recipe)
    targets, skipped, refused, naming = [], [], [], _naming(slots, recipe)
    choosers = [each for each in recipe.targets if all(slot.chooses for slot in slots if _matches(slot, each))]
    for slot in slots:
        if reason := why_not_chosen(slot, recipe, naming) or _why_left_to_choose(slot, choosers):
            skipped.append((slot, reason))
            continue
        rule = next((each for each in recipe.rules if _matches(slot, *each.targets)), None)
        reason = _why_unfit(slot) or (_why_unfit_for(runtime, slot) if runtime else None)
        if not reason and (target := make_target(slot, rule, recipe, runtime)):
            targets.append(target)
        else:
            reason = reason or f"--keep {recipe.for_rule(rule).keep} leaves too few parameters for this mixer and core"
            refused.append((slot, reason))
    if not targets:
        asked = [each for each in skipped if _matches(each[0], *recipe.targets)]
        causes = _listed(refused or asked or skipped) or _other_matrices(model, slots)
        largest = max(causes, key=lambda each: each.values, default=None)
        cause = "the model has no layer to convert" if largest is None else f"{largest.name}: {largest.reason}"
        raise UserError(f"Nothing is left to replace ({cause}).")
    if runtime is not None:
        _require_fused_alike(runtime, slots, targets)
        chosen = [target.slot for target in targets]
        for at, (slot, *_) in enumerate(targets):
            mean_row = functools.partial(runtime.mean_row, slot, chosen)
            targets[at] = targets[at]._replace(mean_row=mean_row, scales_head=runtime.scales_head(slot))
    return Plan(recipe, targets, [*_listed([*skipped, *refused]), *_other_matrices(model, slots)], runtime)


def _why_unfit_for(runtime: Runtime, slot: Slot) -> str | None:
    suits = RUNTIME_FORMATS[runtime.name].suits(*slot.weight.shape)
    return runtime.why_unfit(slot) or (None if suits else "the runtime's blocks of 32 do not divide its rows")


def _require_fused_alike(runtime: Runtime, slots: Sequence[Slot], targets: Sequence[Target]) -> None:
    pools, tensors = {target.slot.name: [target.pool] for target in targets}, defaultdict(list)
    for slot in slots:
        tensors[runtime.fused(slot)].append(slot.name)
    for first, *others in tensors.values():
        if unlike := [name for name in others if pools.get(name) != pools.get(first)]:
            raise UserError(
                f"With --runtime {runtime.name}, {first} and {unlike[0]} are one tensor. "
                "Convert both or neither, and give them the same rule."
            )


def _naming(slots: Sequence[Slot], recipe: Recipe) -> list[str]:
    """The targets that name convolutions or fused experts. A pattern that matches a projection means only those."""
    others = [slot for slot in slots if slot.word is None]
    return [each for each in recipe.targets if each in _WORDS or not any(_matches(slot, each) for slot in others)]


def _listed(skipped: Sequence[tuple[Slot, str]]) -> list[Skipped]:
    """Experts are listed together, under the parameter that holds them."""
    values = Counter[tuple[str, str]]()
    for slot, reason in skipped:
        values[slot.parameter.removesuffix(".weight"), reason] += slot.weight.numel()
    return [Skipped(name, count, reason) for (name, reason), count in values.items()]


def make_target(slot: Slot, rule: Rule | None, recipe: Recipe, runtime: Runtime | None = None) -> Target | None:
    """None if the budget leaves no room for the mixer and the core."""
    own, weight = recipe.for_rule(rule), slot.weight
    if own.quantizes and not FORMATS[own.core].suits(*weight.shape):
        own = own.overridden(core=PLAIN_FORMAT)
    own = own if runtime is None else own.overridden(mixer=NO_MIXER)
    core, mixer = CORES[own.core] if runtime is None else core_of(runtime.name), MIXERS.get(own.mixer)
    budget = Budget(int(own.keep * weight.numel()), "parameters", weight.dtype)
    with torch.device("meta"):
        if own.quantizes:  # The least, until `plan_conversion` has allocated what there is.
            least = core.format.least_bytes(*weight.shape, weight.dtype.itemsize)
            budget = Budget(least, "bytes", weight.dtype, rates=RUNTIME_BITS.get(recipe.runtime))
        skeleton = core.skeleton(weight.shape, mixer, budget, own.resolved_effort)
    if runtime is not None:
        least = budget.amount // len(weight) * runtime.rows_written(slot)
        budget = budget._replace(amount=least, rates=runtime.only_types(own.bits))
    return skeleton and Target(slot, rule, own, budget, skeleton)


def require_matches(slots: Sequence[Slot], recipe: Recipe) -> None:
    ruled = (("The recipe's pattern", rule.targets) for rule in recipe.rules)
    for rule in recipe.rules if not recipe.targets else ():
        found = [slot for slot in slots if _matches(slot, *rule.targets)]
        by_default = (
            recipe.quantizes if slot.word else slot.block or isinstance(slot, EmbeddingSlot) for slot in found
        )
        if found and not any(by_default):
            raise UserError(
                f"The rule for {found[0].name} has no effect: name that layer in the recipe's `targets` too."
            )
    for option, patterns in (("--targets", recipe.targets), ("--exclude", recipe.exclude), *ruled):
        for pattern in patterns:
            if not any(_matches(slot, pattern) for slot in slots):
                if pattern in (EMBEDDINGS, HEAD, *_WORDS) and option == "--exclude":
                    continue
                if pattern == EMBEDDINGS and not recipe.quantizes:
                    raise UserError(f"{option} {pattern!r} needs --bits or --size: only they replace embeddings.")
                parts = [slot.name.split(".") for slot in slots]
                names = [".".join(part[-length:]) for part in parts for length in (1, 2, len(part))]
                hint = suggest(pattern, [*names, *PATTERNS]) or " `structsurgeon inspect` lists the layers."
                raise UserError(f"{option} {pattern!r} matches no layer.{hint}")


def why_not_chosen(slot: Slot, recipe: Recipe, naming: Sequence[str] = ()) -> str | None:
    if _matches(slot, *recipe.exclude):
        tied = isinstance(slot, EmbeddingSlot) and len(slot.modules) > 1
        return "it or a layer that is tied to it is matched by --exclude" if tied else "matched by --exclude"
    if slot.word and not recipe.quantizes:
        return slot.why_not_kept(named=_matches(slot, *naming))
    if recipe.targets:
        return None if _matches(slot, *recipe.targets) else "not among --targets"
    if isinstance(slot, EmbeddingSlot):
        holds_biases = slot.block or slot.weight.shape[1] < _LEAST_EMBEDDING_WIDTH  # of attention: few, and sensitive
        return "a narrow embedding, or one inside a block" if holds_biases else None
    if slot.block is None and not slot.word:
        return _why_unfit(slot) or "outside the repeated blocks"
    return None


def _why_left_to_choose(slot: Slot, choosers: Sequence[str]) -> str | None:
    """Such a layer holds few of the bytes, and a small error in it gives another choice, which no gradient shows."""
    return "its output is a choice, as a router's is" if slot.chooses and not _matches(slot, *choosers) else None


def _matches(slot: Slot, *patterns: str) -> bool:
    globs = [each for each in patterns if each not in (*ROLES, ATTENTION_OUTPUT)]
    return any(each in slot.patterns for each in patterns) or any(
        matches_name(name, glob) for name in slot.names for glob in globs
    )


def matches_name(name: str, pattern: str) -> bool:
    # The leading dot lets `*.h.5.*` match in a base model too, whose names start at `h`.
    return any(fnmatchcase(f".{name}", glob) for glob in (pattern, f"*.{pattern}"))


def _why_unfit(slot: Slot) -> str | None:
    if reason := slot.why_unfit():
        return reason
    if max(slot.weight.shape) > WIDEST:
        return f"wider than {WIDEST:,} channels"
    if slot.weight.numel() >= 2**31 and isinstance(slot, EmbeddingSlot):
        return "an embedding of 2^31 weights or more"
    if min(slot.weight.shape) < _LEAST_WIDTH:
        return f"its weight has under {_LEAST_WIDTH} rows or columns"
    return None


def _other_matrices(model: nn.Module, slots: Sequence[Slot]) -> Iterator[Skipped]:
    """Every remaining parameter with two axes or more, so that nothing large is passed over in silence."""
    known = {id(model.get_parameter(name)) for name in {slot.parameter for slot in slots}}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if parameter.squeeze().ndim < 2 or id(parameter) in known or (is_fused(owner) and name.endswith("_bias")):
            continue
        if isinstance(owner, nn.Embedding):
            reason = "an embedding"
        elif isinstance(owner, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            reason = "a transposed convolution"
        elif isinstance(owner, nn.utils.parametrize.ParametrizationList):
            reason = "a weight that is computed from others, as by weight normalisation"
        elif "expert" in f"{name} {type(owner).__name__}".lower():
            reason = "experts that are fused in a layout of their own"
        else:
            reason = "a bare parameter, not a Linear or Conv1D"
        yield Skipped(name.removesuffix(".weight"), parameter.numel(), reason)
