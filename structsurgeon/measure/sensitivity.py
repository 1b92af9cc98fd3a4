"""What parts of a conversion cost the whole model, each measured with all else left original."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.tasks import Batch, Task
from ..layer import StructuredLinear
from ..models.placement import recomputing
from ..progress import progress
from ..surgery.swap import swapped
from .gradients import Paired, random_gradient
from .scores import comparable, distance


@torch.no_grad()
def costs_alone(
    model: nn.Module, parts: Sequence[Mapping[str, nn.Module]], task: Task, batches: Sequence[Batch]
) -> Tensor:
    """For each part's layers, the mean divergence from the original or, with no logits, the mean dissimilarity."""
    sums, count = torch.zeros(len(parts), dtype=torch.float64), 0
    with progress("Weighing", len(parts) * sum(batch.tokens for batch in batches)) as bar:
        for batch in batches:
            rows, are_logits, _ = task.run(model, batch)
            references = [comparable(each, are_logits) for each in rows.split(16)]
            count += len(rows)
            for at, layers in enumerate(parts):
                with swapped(model, layers):
                    rows = task.run(model, batch).rows
                for own, reference in zip(rows.split(16), references, strict=True):
                    sums[at] += float(distance(comparable(own, are_logits), reference, are_logits).sum())
                bar.update(batch.tokens)
    return sums / count


def costs_on_images(
    model: PreTrainedModel, layers: Mapping[str, StructuredLinear], task: Task, batches: Sequence[Batch]
) -> Tensor:
    """For each layer in place of the module of that name, the divergence of one image, to second order.

    One backward pass measures all layers. An image's patches are alike, so their errors add up before they are squared.
    """
    sums, shifts = torch.zeros(len(layers), dtype=torch.float64), torch.zeros(0)
    anchor = torch.zeros((), requires_grad=True)  # The weights are frozen, so the backward pass runs to this.

    def add(at: int, layer: StructuredLinear, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        with torch.no_grad():
            bias = None if layer.bias is None else layer.bias.to(x)
            products = (nn.functional.linear(x, layer.to_dense().to(x), bias).sub_(y) * gradient).flatten()
            shifts[at] += torch.stack([image.sum() for image in products.tensor_split(shifts.shape[1])]).cpu()

    def on_output(at: int, layer: StructuredLinear, _: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        x = (*args, *kwargs.values())[0].detach().clone()  # Copies, since a model may change either in place.
        return Paired.apply(output + anchor, functools.partial(add, at, layer), x, output.detach().clone())

    with ExitStack() as hooks, recomputing(model), torch.enable_grad(), progress("Weighing", len(batches)) as bar:
        for at, (name, layer) in enumerate(layers.items()):
            hook = functools.partial(on_output, at, layer)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        for batch in batches:
            shifts, outputs = torch.zeros(len(layers), len(batch.media)), task.run(model, batch)
            if outputs.rows.requires_grad:
                outputs.rows.backward(random_gradient(outputs))
            sums += shifts.square().sum(1) / 2
            bar.update()
    return sums / sum(len(batch.media) for batch in batches)
