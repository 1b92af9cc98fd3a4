"""Magnitude pruning and round-to-nearest, which every fit is held against. They use no data and none of the package."""

import copy
import math
from pathlib import Path

import soundfile
import torch
from PIL import Image

from structsurgeon import StructuredLinear

from .tiny import example, place_of, processor_for, reads

EXAMPLES = 12


def magnitude_pruned(original, converted, keep):
    """The original, with only the largest entries of each weight that `converted` replaces."""

    def prune(weight):
        least = weight.abs().flatten().topk(math.ceil(keep * weight.numel())).values[-1]
        return weight * (weight.abs() >= least)

    return _with_weights(original, converted, prune)


def rounded_to_nearest(original, converted, bits):
    """The same with each row on an even grid from its least entry to its largest. `bits` counts those two floats."""

    def quantize(weight):
        steps = max(2, math.ceil(2 ** (bits - 2 * 32 / weight.shape[1]))) - 1
        low, high = weight.aminmax(dim=1, keepdim=True)
        scale = ((high - low) / steps).clamp(min=1e-12)
        return low + scale * ((weight - low) / scale).round()

    return _with_weights(original, converted, quantize)


@torch.no_grad()
def _with_weights(original, converted, compress):
    baseline = copy.deepcopy(original)
    for name, layer in converted.named_modules():
        if isinstance(layer, StructuredLinear):
            weight, _ = place_of(baseline, name)
            weight.copy_(compress(weight.flatten(1)).view(weight.shape))
    return baseline


@torch.no_grad()
def error_ratio(original, converted, baseline, inputs):
    """The squared error of the converted model's outputs, over that of the baseline's."""

    def outputs(model):
        results = [model(**each) for each in inputs]
        return torch.cat([each.get("logits", each.get("image_embeds", each[0])).flatten() for each in results])

    expected = outputs(original)
    return float((outputs(converted) - expected).square().sum() / (outputs(baseline) - expected).square().sum())


def inputs_from(data, model, tokenizer):
    """Single examples for a tiny model, from the file or the folder that it was calibrated on."""
    template, processor = {name: value[:1] for name, value in example(model).items()}, processor_for(model, tokenizer)
    if reads(model) == "text":
        ids = tokenizer(Path(data).read_text(encoding="utf-8")).input_ids[-EXAMPLES * 48 :]
        inputs = [{"input_ids": row} for row in torch.tensor(ids).view(EXAMPLES, 1, 48)]
        if "decoder_input_ids" in template:  # A decoder is calibrated on what the original writes.
            written = model.generate(torch.tensor(ids).view(EXAMPLES, 48), max_new_tokens=12, do_sample=False)
            return [each | {"decoder_input_ids": row[None]} for each, row in zip(inputs, written, strict=True)]
        return inputs
    files = sorted(Path(data).rglob("*.*"), key=lambda file: int(file.stem))[:EXAMPLES]
    if reads(model) == "image":
        images = getattr(processor, "image_processor", processor)
        return [template | dict(images(Image.open(file), return_tensors="pt")) for file in files]
    extractor, inputs = getattr(processor, "feature_extractor", processor), []
    for sound, rate in map(soundfile.read, files):
        sound = torch.tensor(sound).mean(1)[None, None]
        sound = torch.nn.functional.interpolate(sound, scale_factor=extractor.sampling_rate / rate, mode="linear")
        features = extractor(sound.flatten().numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")
        inputs.append(template | {model.main_input_name: features[model.main_input_name]})
    return inputs
