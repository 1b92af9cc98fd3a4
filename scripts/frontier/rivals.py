"""Other ways to shrink the projections in a model's blocks.

Each overwrites the weights with their dense equivalent, and returns the model with the size that it would have if
packed. A pruned layer is counted as structsurgeon stores one: its kept values, and one bit per position.
"""

import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

from structsurgeon.checkpoint.size import Size, saved_tensors, size_of
from structsurgeon.models.walk import find_projections


def by_magnitude(model, keep):
    def shrink(_, weight):
        return _pruned(weight * (weight.abs() > weight.abs().flatten().kthvalue(_dropped(weight, keep)).values))

    return _shrunk(model, shrink)


def by_svd(model, keep):
    def shrink(_, weight):
        rank = int(keep * weight.numel() / sum(weight.shape))
        left, sizes, right = torch.linalg.svd(weight, full_matrices=False)
        values = rank * sum(weight.shape)
        return left[:, :rank] * sizes[:rank] @ right[:rank], values, 4 * values

    return _shrunk(model, shrink)


def by_rounding(model):
    """To the nearest of 255 levels, with a scale for each output. The activations stay float32."""

    def shrink(_, weight):
        step = weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        return (weight / step).round() * step, weight.numel() + len(step), weight.numel() + 4 * len(step)

    return _shrunk(model, shrink)


def by_sparsegpt(model, keep, tokenizer, windows, python):
    with tempfile.TemporaryDirectory() as folder:
        for part in (model, tokenizer):
            part.save_pretrained(folder)
        save_file({"windows": windows}, Path(folder, "windows.safetensors"))
        script = Path(__file__).with_name("sparsegpt.py")
        subprocess.run([python, script, folder, str(keep), *(each.name for each in _targets(model))], check=True)
        weights = load_file(Path(folder, "pruned.safetensors"))
        return _shrunk(model, lambda name, _: _pruned(weights[name]))


def by_hqq(model, bits):
    """The `hqq` package at its defaults. It leaves all else in float16, and its size is that of the whole file."""
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    values, stored = size_of(model).parameters, saved_tensors(model.half())
    settings, weights = BaseQuantizeConfig(nbits=bits), {}
    for target in _targets(model):
        layer = HQQLinear.from_weights(target.weight.contiguous(), None, settings, device="cpu")
        del stored[f"{target.name}.weight"]
        stored |= {f"{target.name}.{name}": tensor for name, tensor in layer.state_dict().items()}
        weights[target.name] = layer.dequantize()
        values += layer.meta["scale"].numel() + layer.meta["zero"].numel()
    size = len(save({name: tensor.detach().contiguous() for name, tensor in stored.items()}))
    for target in _targets(model.float()):
        target.weight.copy_(weights[target.name])
    return model, Size(values, size)


def _dropped(weight, keep):
    return max(1, round((1 - keep) * weight.numel()))


def _pruned(weight):
    kept = int(weight.count_nonzero())
    return weight, kept, 4 * kept + weight.numel() // 8


def _targets(model):
    return [projection for projection in find_projections(model) if projection.block]


def _shrunk(model, shrink):
    """`shrink` takes a name and an (out, in) float32 weight, and gives the new weight, its values and its bytes."""
    values, size = size_of(model)
    for target in _targets(model):
        weight, own_values, own_bytes = shrink(target.name, target.weight)
        target.weight.copy_(weight)
        values, size = values + own_values - weight.numel(), size + own_bytes - 4 * weight.numel()
    return model, Size(values, size)
