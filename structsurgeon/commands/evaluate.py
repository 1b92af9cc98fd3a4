"""`structsurgeon evaluate`: a model's own metric on some data, alone or against another model."""

import math
from typing import Any

import torch

from ..data.calibration import sampled_split
from ..data.reading import characters_for, read_inputs
from ..data.tasks import TextTask, task_for
from ..errors import UserError
from ..export.onnx.opening import export_report, opener
from ..measure.numbering import require_same_numbering
from ..measure.quality import quality_of, quality_warnings
from ..measure.scores import as_is, collect
from ..models.health import require_finite
from ..models.placement import require_device
from ..models.sentence import open_encoder
from ..models.source import Source, require_alike
from ..recipes.recipe import Inputs
from ..report.schema import Estimate, estimates_of


def evaluate(
    source: Source, inputs: Inputs, *, against: str | None = None, max_tokens: int | None = None, device: str = "cpu"
) -> dict[str, Any]:
    require_device(device)
    if max_tokens is not None and max_tokens < 1:
        raise UserError(f"--max-tokens must be above 0, not {max_tokens}.")
    corpus, _ = read_inputs(inputs, characters_for(max_tokens))
    assert corpus is not None
    sources = [each for each in (source, against and source.original(against)) if each]
    exports = [*map(export_report, sources)]
    if any(report["onnx"].get("last_logits") for report in exports if report):
        raise UserError("An export with --last-logits cannot score a text. Evaluate one that is made without it.")
    models = [opener(each, device)() for each in sources]
    for each in (model for model in models if isinstance(model, torch.nn.Module)):
        # transformers' own `float` refuses a compressed-tensors model, whose scales can be cast like any floats.
        require_finite(torch.nn.Module.float(each) if device == "cpu" else each, str(each.name_or_path))
    outlines = [
        each.skeleton() if export else model for each, export, model in zip(sources, exports, models, strict=True)
    ]
    if against is not None:
        require_alike(*outlines)
    task = task_for(outlines[-1], source.processor(), corpus, open_encoder(sources[-1]))
    task.original = None if against is None else lambda: models[-1]
    task.scores_answers = True
    if isinstance(task, TextTask):
        task.read_whole_examples()
    examples = task.examples(corpus)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # The same tokens are masked on every run.
        split = sampled_split(task, corpus.name, examples, max_tokens or math.inf)
    if against is None and not (examples[0].text if task.describes else split.batches[0].labels is not None):
        raise UserError(f"{corpus.name} has no labels for this model. Give labelled data, or pass --against MODEL.")
    model, *reference = map(as_is, models)
    scores = collect(model, reference[0] if reference else None, task, split.batches, "Evaluating")
    require_same_numbering(scores, task, corpus.name)

    result: dict[str, Any] = {"model": source.name, "data": corpus.name, "predictions": len(scores["group"])}
    quality: Any = quality_of(scores, task, corpus.name)
    metric = quality["metric"]
    listed: Any = [{k: v for k, v in each.items() if k in Estimate.__annotations__} for each in estimates_of(quality)]
    own, others = ({each["metric"]: each[moment] for each in listed} for moment in ("after", "before"))
    if metric == "accuracy":
        from sklearn.metrics import f1_score  # It takes seconds to import.

        for side, name in ((own, "prediction"), (others, "reference_prediction"))[: len(models)]:
            side["f1"] = float(f1_score(scores["label"], scores[name], average="macro"))
    result |= {"metric": metric, "value": quality["after"], "interval": quality["interval"], "metrics": own}
    result["figures"] = listed
    if against is not None:
        result["against"] = {"model": against, "metric": metric, "value": quality["before"], "metrics": others}
        result["against"] |= {"divergence": quality["divergence"], "agreement": quality["agreement"]}
        result["against"] |= {
            "difference": quality["after"] - quality["before"],
            "interval": quality["difference_interval"],
        }
        result["warnings"] = quality_warnings(quality)
    return result
