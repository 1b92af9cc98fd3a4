"""Find a model's projections and repeated blocks from its structure."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Sized

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..nn.linear import StructuredLinear
from .convolutions import AnyConvolution, Convolution
from .experts import Expert, is_fused, matmul_name, projections_of
from .slots import CONVOLUTIONS, EXPERTS, EmbeddingSlot, Projection, Slot

ROLES = {
    "attention": re.compile(r"att(n|ention)", re.IGNORECASE),
    "mlp": re.compile(r"mlp|ffn|feed_?forward|intermediate|output|expert|dense|\bfc\d|\blinear\d", re.IGNORECASE),
}
ATTENTION_OUTPUT = "attention-output"
EMBEDDINGS, HEAD = "embeddings", "head"
PATTERNS = (*ROLES, ATTENTION_OUTPUT, EMBEDDINGS, HEAD, CONVOLUTIONS, EXPERTS)
_CHOOSER = re.compile(r"Router|Gating$|Indexer|Quantizer?$|EuclideanCodebook$")  # of a class
_CHOOSING = re.compile(r"(^|_)(router|routing|indexer)(_|$)")  # of an attribute
_GATES = ("gate", "wg", "gating", "gating_network")
_EXITS = frozenset(["o", "o_proj", "out_proj", "out_lin", "c_proj", "dense", "wo", "down_proj"])


def find_projections(model: nn.Module) -> list[Projection]:
    uses, found = _uses(model), []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and isinstance(module.weight, nn.Parameter):
            block = enclosing_block(model, name)
            role = None if block is None else _role(model, name, block)
            patterns = (*filter(None, [role]), *[EXPERTS] * (f".{EXPERTS}." in name))
            found.append(Projection(name, block, patterns, module, role, tied=uses[id(module.weight)] > 1))
    parts = defaultdict(list)
    for projection in found:
        parts[projection.block, projection.role].append(projection)
    exits = {name for (_, role), members in parts.items() if role == "attention" for name in find_exits(members)}
    return [
        dataclasses.replace(each, patterns=(*each.patterns, *[ATTENTION_OUTPUT] * (each.name in exits)))
        for each in found
    ]


def _find_lowerable(model: nn.Module) -> Iterator[Slot]:
    uses = _uses(model)
    for name, module in model.named_modules():
        if isinstance(module, AnyConvolution) and isinstance(module.weight, nn.Parameter):
            block = enclosing_block(model, name)
            patterns = (CONVOLUTIONS, *filter(None, [block and _role(model, name, block)]))
            yield Convolution(name, block, patterns, module, tied=uses[id(module.weight)] > 1)
        elif is_fused(module):
            block = enclosing_block(model, name)
            for index, own in itertools.product(range(len(module.down_proj)), projections_of(module)):
                tied = uses[id(module.get_parameter(own))] > 1
                yield Expert(f"{name}.{index}.{matmul_name(own)}", block, (EXPERTS, "mlp"), module, index, own, tied)


def _uses(model: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def own_norms(model: nn.Module) -> list[str]:
    """The norms with parameters that nothing else uses."""
    uses = _uses(model)
    return [
        name
        for name, module in model.named_modules()
        if is_norm(module) and {uses[id(each)] for each in module.parameters()} == {1}
    ]


def find_slots(model: nn.Module, *, embeddings: bool) -> list[Slot]:
    """Projections, convolutions and experts, in the model's order. Then, if asked, the embeddings and the head."""
    places = {name: at for at, (name, _) in enumerate(model.named_modules())}
    found = (*_find_plain(model, embeddings=embeddings), *_find_lowerable(model))
    slots = [
        dataclasses.replace(slot, chooses=not isinstance(slot, Expert) and _chooses(model, slot)) for slot in found
    ]
    return sorted(
        slots, key=lambda slot: len(places) if isinstance(slot, EmbeddingSlot) else places[slot.lowered or slot.name]
    )


def _chooses(model: nn.Module, slot: Slot) -> bool:
    """Whether it is part of a router, of a sparse attention's indexer or of a vector quantizer.

    A router that is not called one stands beside its experts, as their gate or with an output for each.
    """
    for name in reversed([*ancestors(slot.name), slot.name]):
        module, (parent, _, own) = model.get_submodule(name), name.rpartition(".")
        if own == EXPERTS or hasattr(module, EXPERTS):  # A whole mixture may be called a router.
            break
        if _CHOOSER.search(type(module).__name__) or _CHOOSING.search(own):
            return True
        if (experts := getattr(model.get_submodule(parent), EXPERTS, None)) is not None:
            count = len(experts) if isinstance(experts, Sized) else getattr(experts, "num_experts", None)
            return own in _GATES or (name == slot.name and len(slot.weight) == count)
    return False


def _find_plain(model: nn.Module, *, embeddings: bool) -> list[Slot]:
    projections, head = find_projections(model), getattr(model, "get_output_embeddings", lambda: None)()
    if not embeddings:  # Where a layer is called `head`, the word means that one.
        named = any(each.name.rpartition(".")[2] == HEAD for each in projections)
        return [
            dataclasses.replace(each, patterns=(HEAD,)) if each.module is head and not named else each
            for each in projections
        ]
    found: list[EmbeddingSlot] = []
    for modules in weight_sharers(model):
        kinds = {
            EMBEDDINGS if isinstance(each, nn.Embedding) else HEAD if isinstance(each, nn.Linear) else ""
            for each in modules.values()
        }
        if "" not in kinds and (EMBEDDINGS in kinds or head in modules.values()):
            name = next(iter(modules))
            found.append(EmbeddingSlot(name, enclosing_block(model, name), tuple(sorted(kinds)), modules))
    return [*(each for each in projections if not any(each.name in slot.modules for slot in found)), *found]


def weight_sharers(model: nn.Module) -> list[dict[str, nn.Module]]:
    """For each parameter, the modules that hold it by their names, the embeddings first."""
    groups, places = defaultdict[int, dict[str, nn.Module]](dict), set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, own = name.rpartition(".")
        parent, _, child = owner.rpartition(".")
        if (place := (id(model.get_submodule(parent)), child, own)) not in places:  # A parent may have two names.
            places.add(place)
            groups[id(parameter)][owner if own == "weight" else name] = (
                model.get_submodule(owner) if own == "weight" else model
            )
    return [
        dict(sorted(group.items(), key=lambda item: not isinstance(item[1], nn.Embedding))) for group in groups.values()
    ]


def find_exits(members: Sequence[Projection]) -> list[str]:
    """The projections with a usual name for a way out or, failing that, the last that returns to the hidden size."""
    back = [member.name for member in members[1:] if member.weight.shape[0] == members[0].weight.shape[1]]
    return [member.name for member in members if member.name.rpartition(".")[2] in _EXITS] or back[-1:]


def find_blocks(module: nn.Module, in_stack: bool = False) -> list[nn.Module]:
    """The outermost members of stacks that can be called, and that hold a matrix or its replacement."""
    if in_stack and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        inside = (part for child in module.children() for part in child.modules())
        kinds = nn.Linear | Conv1D | AnyConvolution | StructuredLinear
        return [module] if any(isinstance(part, kinds) or is_fused(part) for part in inside) else []
    found = (block for child in module.children() for block in find_blocks(child, in_stack or _is_stack(module)))
    return list(dict.fromkeys(found))


def hidden_states(passed: object) -> Tensor | None:
    """The (sequences, length, features) tensor that leads a block's arguments or its outputs, if there is one."""
    first = passed[0] if isinstance(passed, tuple | list) and passed else passed
    return first if isinstance(first, Tensor) and first.ndim == 3 and first.is_floating_point() else None


def enclosing_block(model: nn.Module, name: str) -> str | None:
    """The outermost member of a stack that holds `name` inside it."""
    return next((each for each in ancestors(name) if _is_stack(model.get_submodule(each.rpartition(".")[0]))), None)


def _is_stack(module: nn.Module) -> bool:
    """A module list, or a sequence of modules of one class."""
    alike = isinstance(module, nn.Sequential) and len({*map(type, module)}) == 1 < len(module)
    return alike or isinstance(module, nn.ModuleList)


def ancestors(name: str) -> Iterator[str]:
    """`a`, then `a.b`, for `a.b.c`."""
    return (name[:at] for at, character in enumerate(name) if character == ".")


def _role(model: nn.Module, name: str, block: str) -> str | None:
    classes = [type(model.get_submodule(parent)).__name__ for parent in ancestors(name) if len(parent) > len(block)]
    words = " ".join([block.split(".")[-2], name.removeprefix(block), *classes])
    return next((role for role, pattern in ROLES.items() if pattern.search(words)), None)
