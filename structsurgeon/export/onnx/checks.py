"""Compare a graph in ONNX Runtime with its checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...data.tasks import is_causal
from ...errors import UserError, explained, first_line
from ...kernels import cpu
from .interface import PAST, PRESENT, Flat, example
from .lengths import SHORT, lengths_to_check
from .runtime import Exported

_LONGEST_PROMPT = 512  # A decoder reaches greater lengths from a made-up cache, whose cost is linear.
_LAST_TOKENS = 64  # Of a decoder's logits, which are large, only so many are compared.
_TOLERANCE = 5e-3  # With float activations, only the order of sums differs.


class Case(NamedTuple):
    length: int
    inputs: dict[str, Any]  # as `Flat` takes them
    expected: dict[str, Tensor]  # with float activations


@torch.no_grad()
def cases_of(model: PreTrainedModel, processor: Any) -> list[Case]:
    """A short padded batch, one short input, and a padded batch at each greater length."""
    short, *longer = lengths_to_check(model)
    sizes = [(5, short), (1, short), *((2, length) for length in longer)]
    # The longest runs first, since a short input switches BigBird to full attention for good.
    return [_case(Flat(model), processor, *size) for size in reversed(sizes)][::-1]


def _case(flat: Flat, processor: Any, batch: int, length: int) -> Case:
    inputs: dict[str, Any] = example(flat.model, processor, batch, length)
    what = f"{type(flat.model).__name__} fails on a padded batch" + f" of length {length:,}" * (length > SHORT)
    with cpu.activations("float"), explained(what, Exception):
        if length > _LONGEST_PROMPT and is_causal(flat.model):
            inputs = _after_cache(flat, inputs, length - _LAST_TOKENS)
        outputs = flat(**inputs)
    if outputs.pop(PRESENT, None) is not None:
        outputs["logits"] = _compared_logits(outputs["logits"])
    return Case(length, inputs, outputs)


def _after_cache(flat: Flat, inputs: dict[str, Tensor], earlier: int) -> dict[str, Any]:
    """The cache repeats that of the last tokens. It drifts along the sequence, so that it matters which are seen."""
    last = {name: tensor[:, earlier:] for name, tensor in inputs.items()}
    repeats, drift = torch.arange(earlier) % _LAST_TOKENS, torch.linspace(-1, 1, earlier)[:, None]
    past = [{name: each[:, :, repeats] * drift for name, each in layer.items()} for layer in flat(**last)[PRESENT]]
    return {**last, "attention_mask": inputs["attention_mask"], PAST: past}


def _compared_logits(logits: Tensor) -> Tensor:
    """They count from their mean, which changes no probability."""
    last = logits[:, -_LAST_TOKENS:]
    return last - last.mean(-1, keepdim=True)


def differences(exported: Exported, case: Case) -> dict[str, float]:
    """For each output, the norm of the difference over that of the checkpoint's, with padding left out."""
    mask, result = case.inputs.get("attention_mask"), {}
    if any(name.startswith(PAST) for name in exported.shapes):
        found = {"logits": (logits := _in_two_steps(exported, case.inputs))}
        last = slice(-logits.shape[1], None)
        mask, expected = case.inputs["attention_mask"][:, last], {"logits": case.expected["logits"][:, last]}
    else:
        found, expected = exported(**case.inputs), case.expected
    for name, wanted in expected.items():
        real = mask.bool() if mask is not None and wanted.shape[:2] == mask.shape else slice(None)
        error, size = (each[real].double().norm() for each in (found[name] - wanted, wanted))
        result[name] = float(error / size.clamp_min(1e-30))
    return result


def _in_two_steps(exported: Exported, inputs: Mapping[str, Any]) -> Tensor:
    """A decoder takes its last token from the cache."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    past = {
        f"{PAST}.{at}.{name}": each for at, layer in enumerate(inputs.get(PAST, ())) for name, each in layer.items()
    }
    prompt = exported.step(ids[:, :-1], mask[:, :-1], past)
    last = exported.step(ids[:, -1:], mask, prompt)
    return _compared_logits(torch.cat([prompt["logits"][:, -_LAST_TOKENS:], last["logits"]], 1))


def require_agreement(exported: Exported, cases: list[Case], name: str) -> None:
    """`exported` has float activations, so that no difference hides in the noise of quantizing them."""
    for case in cases:
        where = f" at a length of {case.length:,} tokens" * ("input_ids" in case.inputs)
        wrong = f"The traced graph of {name} is wrong{where}"
        try:
            found = differences(exported, case)
        except (UserError, RuntimeError) as error:  # The runtime fails, or an output has another shape.
            raise UserError(f"{wrong}. {first_line(error)}") from error
        for output, difference in found.items():
            if not difference < _TOLERANCE:
                raise UserError(
                    f"{wrong}: its {output} differs from the checkpoint's by {difference:.2g} of the norm. "
                    "The model takes another path there than on the traced input. `--format dense` can export it."
                )
