"""What parts of a conversion cost the whole model, each measured with all else left original."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..data.tasks import Batch, Task
from ..progress import progress
from ..surgery.swap import swapped
from .scores import comparable, distance


@torch.no_grad()
def costs_alone(
    model: nn.Module, parts: Sequence[Mapping[str, nn.Module]], task: Task, batches: Sequence[Batch]
) -> Tensor:
    """For each part's layers, the mean KL divergence from the original or, with no logits, the dissimilarity."""
    sums, count = torch.zeros(len(parts), dtype=torch.float64), 0
    with progress("Sensitivity", len(parts) * sum(batch.tokens for batch in batches)) as bar:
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
