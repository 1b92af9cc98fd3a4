"""`structsurgeon run`: try a model on its own task, alone or beside another."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import UserError
from ..export.onnx.opening import export_report
from ..models.placement import require_device
from ..models.sentence import has_pooling
from ..models.source import Source, own_auto_class
from ..models.uses import CHAT_EXAMPLE, RANKING, SIMILARITY, Use, use_of
from .answers import Answerer, Write

_LIST = 2, math.inf, "a query, and then the texts to rank"
_INPUTS = {
    "question-answering": (2, 2, "a question, and then the text that answers it"),
    "text-classification": (1, 2, "a text, or a pair"),
    SIMILARITY.task: _LIST,
    RANKING.task: _LIST,
}


def use_for(source: Source) -> Use:
    if export_report(source):
        raise UserError(f"{source} is an ONNX export. Run the checkpoint that it was made from, or `evaluate` it.")
    config = source.config()
    name = (config.architectures or ["A model of no class"])[0]
    use = SIMILARITY if has_pooling(source) else use_of(own_auto_class(name, getattr(config, "auto_map", None)) or name)
    if use is None:
        raise UserError(f"`run` knows no task for {name}. `evaluate --against` compares its outputs with another's.")
    if source.processor() is None:
        raise UserError(f"{source} has no tokenizer or processor, so it cannot be given an input.")
    return RANKING if use.task == "text-classification" and config.num_labels == 1 else use


def run(
    source: Source,
    inputs: Sequence[str],
    write: Write,
    *,
    against: str | None = None,
    typed: Iterable[str] | None = None,
    device: str = "cpu",
    new_tokens: int = 128,
) -> dict[str, Any]:
    """Answers go to `write` as they come. An empty `against` is the original. A chat with no inputs takes `typed`."""
    require_device(device)
    if new_tokens < 1:
        raise UserError(f"--max-new-tokens must be above 0, not {new_tokens}.")
    use, other = use_for(source), None if against is None else source.original(against)
    least, most, wanted = _INPUTS.get(use.task, (1, 1, "one file" if use.reads_files else "one text, in quotes"))
    if (inputs or use.reads_files) and not (least <= len(inputs) <= most and all(inputs)):
        raise UserError(f"{source} is for {use.task}, so give it {wanted}.")
    if against is not None and other is None:
        raise UserError(f"{source} does not name an original. Pass --against MODEL.")
    if other and use_for(other).task != use.task:
        raise UserError(f"{other} is not for {use.task}, as {source} is.")
    models = [Answerer(each, use.task, each.processor(), device, new_tokens) for each in (source, other) if each]
    rounds: Iterable[Sequence[str]] = [inputs or ((CHAT_EXAMPLE,) if models[0].is_chat else use.example)]
    if not inputs and models[0].is_chat and typed is not None:
        rounds = ([line] for line in typed if line.strip())
    elif not inputs:
        write("".join(f"> {text}\n" for each in rounds for text in each))
    turns = [
        {"inputs": [*each], "answers": [_answer(model, each, write, bool(other)) for model in models]}
        for each in rounds
    ]
    return {"model": source.name, "against": other and other.name, "task": use.task, "turns": turns}


def _answer(model: Answerer, inputs: Sequence[str], write: Write, is_named: bool) -> str:
    write(f"\n[{model.source}]\n" * is_named)
    text = model.answer(inputs, write)
    write("\n")
    return text
