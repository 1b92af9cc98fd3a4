"""A quantized embedding matrix, and the modules that read it in place of embeddings and of an output head."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..integrations.modules import with_state_of
from ..mixers.base import Mixer
from .cores.base import Core
from .lazy_weight import ComputedWeight
from .linear import StructuredLinear, is_plain_inference

_FEW_ROWS = 8


class EmbeddingMatrix(StructuredLinear):
    """A (rows, features) matrix, `mean_row` plus a structured remainder. A call is the output head's matmul.

    `zero_row` is a padding row that stays exactly zero. `head_scales` divide the head's inputs, for another runtime
    that folds them into a norm. No checkpoint has them.
    """

    def __init__(
        self,
        core: Core,
        in_mixer: Mixer | None,
        mean_row: Tensor,
        zero_row: int | None = None,
        head_scales: Tensor | None = None,
    ) -> None:
        super().__init__(core, in_mixer)
        if zero_row is not None and zero_row not in range(core.out_features):
            raise UserError(f"an embedding of {core.out_features} rows has no row {zero_row}")
        self.mean_row, self.zero_row = nn.Parameter(mean_row), zero_row
        self.head_scales = None if head_scales is None else nn.Parameter(head_scales)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x if self.head_scales is None else x / self.head_scales.to(x.dtype))
        shift = (x @ self.mean_row.to(x.dtype))[..., None]
        y = y + shift if y.requires_grad or shift.requires_grad else y.add_(shift)  # Logits are large.
        if self.zero_row is not None:
            y[..., self.zero_row] = 0
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        """(..., features). Only these rows are decoded."""
        if torch.compiler.is_compiling() or (rows := self._few_rows(ids)) is None:
            rows = self.core.rows(ids.flatten())
            rows = (rows if self.in_mixer is None else self.in_mixer.after(rows)).view(*ids.shape, self.in_features)
        rows = rows + self.mean_row
        return rows if self.zero_row is None else rows.masked_fill((ids == self.zero_row)[..., None], 0)

    def _few_rows(self, ids: Tensor) -> Tensor | None:
        """In one call of the CPU kernel, which mixes each row alone."""
        if not (is_plain_inference(ids) and ids.dtype is torch.long and ids.numel() <= _FEW_ROWS):
            return None
        call = self._prepared() or ((forms := self.kernel_forms()) and self._prepare(forms))
        if not (call and call.looks_up):
            return None
        rows = self.mean_row.new_empty(*ids.shape, self.in_features)
        return call.run("decode_rows", ids.numel(), ids.contiguous(), rows)

    def to_dense(self) -> Tensor:
        return self.lookup(torch.arange(self.out_features, device=self.mean_row.device))

    def describe(self) -> dict[str, Any]:
        scaled = {} if self.head_scales is None else {"head_scales": True}
        return {**super().describe(), "zero_row": self.zero_row, **scaled}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        layer = StructuredLinear.rebuild(description)
        scales = torch.ones(layer.in_features) if description.get("head_scales") else None
        return cls(layer.core, layer.in_mixer, torch.zeros(layer.in_features), description["zero_row"], scales)


class EmbeddingReader(ComputedWeight):
    """Of the modules that share a matrix, one owns it as the child `table`, so that it is stored and counted once."""

    table: EmbeddingMatrix

    @property
    def weight(self) -> Tensor:
        return self.table.weight


class StructuredEmbedding(EmbeddingReader, nn.Embedding):  # type: ignore[override]
    """Stands between an embedding's own class and `nn.Embedding`, so all that the subclass adds still happens."""

    dense_class: type[nn.Embedding]

    def forward(self, input: Tensor) -> Tensor:
        return self.table.lookup(input)

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find a class that was made at run time.
        return _blank_embedding, (self.dense_class,), vars(self)

    def dense(self, weight: nn.Parameter) -> nn.Module:
        embedding = with_state_of(self, object.__new__(self.dense_class), but=["weight", "table"])
        embedding.weight = weight
        return embedding


class StructuredHead(EmbeddingReader):
    def __init__(self, in_features: int, out_features: int, bias: Any) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = in_features, out_features, bias  # The model may tie the bias.

    def forward(self, x: Tensor) -> Tensor:
        return self.table(x) if self.bias is None else self.table(x) + self.bias

    def dense(self, weight: nn.Parameter) -> nn.Module:
        head = nn.Linear(self.in_features, self.out_features, device="meta")
        head.weight, head.bias = weight, self.bias
        return head


def embedding_readers(modules: Mapping[str, nn.Module], matrix: EmbeddingMatrix) -> dict[str, nn.Module]:
    """What replaces each of the embeddings and heads that share one weight. The first owns the matrix."""
    readers: dict[str, nn.Module] = {
        name: with_state_of(module, _blank_embedding(type(module)), but=["weight", "table"])
        if isinstance(module, nn.Embedding)
        else StructuredHead(matrix.in_features, matrix.out_features, module.bias)
        for name, module in modules.items()
    }
    owner, *others = readers.values()
    owner.table = matrix
    for reader in others:
        vars(reader)["table"] = matrix  # An attribute, and not a child.
    return readers


def adopt_orphans(model: nn.Module) -> None:
    """A matrix whose owner has been replaced goes to the first of its other readers."""
    owned = set(model.modules())
    for reader in [module for module in model.modules() if isinstance(module, EmbeddingReader)]:
        if reader.table not in owned:
            owned.add(reader.table)
            reader.table = reader.table


@functools.cache
def _embedding_class(dense_class: type) -> type:
    bases = (StructuredEmbedding,) if dense_class is nn.Embedding else (dense_class, StructuredEmbedding)
    return type(f"Structured{dense_class.__name__}", bases, {"dense_class": dense_class, "__module__": __name__})


def _blank_embedding(dense_class: type) -> Any:
    return object.__new__(_embedding_class(dense_class))
