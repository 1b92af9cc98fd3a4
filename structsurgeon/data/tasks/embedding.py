"""Sentence embeddings: a sentence-transformers model, with its own prompts, length limit, pooling and later modules."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..corpus import PAIR, Corpus, Example
from .base import Batch, Outputs, failing_as
from .metrics import Metric
from .text import Encoded, TextTask

_NEIGHBOURS = 10
_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}  # as `encode_query` and its twin look
_ROLES = (None, *_PROMPTS)


class EmbeddingTask(TextTask):
    """Each text is embedded alone. Of a pair, the first is a query and the second a document."""

    def __init__(self, model: PreTrainedModel, encoder: Any) -> None:
        """`encoder` is a `SentenceTransformer`, whose first module `model` stands in for."""
        self.encoder = copy.deepcopy(encoder, {id(encoder.transformers_model): model})
        super().__init__(model, self.encoder.tokenizer)
        self.head = nn.Sequential(*[*self.encoder][1:]).float().eval().requires_grad_(False)
        self.classifies = self.is_multi_label = self.needs_decoder_inputs = False
        if "labels" in self.arguments:  # It was saved with a head of its own, which the encoder leaves out.
            self.options = {"output_hidden_states": True}

    def examples(self, corpus: Corpus) -> list[Example]:
        return [*dict.fromkeys(Example(row.text, other_texts=row.other_texts) for row in super().examples(corpus))]

    def settings(self, batches: Sequence[Batch]) -> list[Any]:
        modules: Any = [(repr(module), getattr(module, "get_config_dict", dict)()) for module in self.head]
        return [*super().settings(batches), modules, self.encoder.truncate_dim, self.encoder.similarity_fn_name]

    def _groups(self, examples: Sequence[Example], size: int) -> Iterator[list[Encoded]]:
        seen: set[tuple[str | None, str]] = set()
        for example in examples:
            texts = dict(zip(_PROMPTS if PAIR in example.texts else [None], example.texts.values(), strict=True))
            new = [(role, text) for role, text in texts.items() if text.strip() and (role, text) not in seen]
            seen.update(new)
            yield [(encoded, example) for each in new if (encoded := self._encoded(*each))["input_ids"]]

    def _encoded(self, role: str | None, text: str) -> dict[str, Any]:
        names = [*_PROMPTS.get(role or "", ()), self.encoder.default_prompt_name]
        prompt = next((self.encoder.prompts[name] for name in names if name in self.encoder.prompts), None)
        own = getattr(self.encoder[0], f"{role}_length", None)
        with failing_as(type(self.encoder).__name__):
            features = self.encoder.preprocess(
                [text], prompt, task=role, max_length=min(self.window, own or self.window)
            )
        ids = features["input_ids"][features["attention_mask"].bool()].tolist()
        return {"input_ids": ids, "marks": [_ROLES.index(role), features.get("prompt_length", 0)]}

    def run(self, model: nn.Module, batch: Batch) -> Outputs:
        assert batch.marks is not None
        output = self._call(model, batch)
        states = (output["last_hidden_state"] if "last_hidden_state" in output else output["hidden_states"][-1]).float()
        self.head.to(states.device)
        embeddings = []
        for tokens, (_, prompt_length) in zip(states.split(1), batch.marks.tolist(), strict=True):
            mask = tokens.new_ones(tokens.shape[:2], dtype=torch.long)
            with failing_as(type(self.encoder).__name__):
                features = self.head(
                    {"token_embeddings": tokens, "attention_mask": mask, "prompt_length": prompt_length}
                )
                embeddings.append(features["sentence_embedding"][:, : self.encoder.truncate_dim])
        return Outputs(torch.cat(embeddings), False)

    def predictions(self, model: nn.Module, batch: Batch, outputs: Outputs) -> list[Any]:
        assert batch.marks is not None
        return [*zip(batch.marks[:, 0].tolist(), outputs.rows.cpu(), strict=True)]

    def metrics(self, own: list[Any], reference: list[Any] | None) -> list[Metric]:
        """The share of each query's nearest documents, or of each text's nearest others, that are the original's."""
        if reference is None:
            return []
        roles = torch.tensor([role for role, _ in own])
        queries, documents = (roles == _ROLES.index(role) for role in _PROMPTS)
        among_themselves = not queries.any() or int(documents.sum()) < _NEIGHBOURS
        if among_themselves:
            queries = documents = torch.ones_like(queries)
        candidates = int(documents.sum()) - among_themselves
        if candidates < 2:
            return [Metric.mean("neighbour_overlap", [], 1)]
        count = min(_NEIGHBOURS, max(1, round(candidates / _NEIGHBOURS)))
        ours, theirs = (
            self._nearest(rows[queries], rows[documents], count, among_themselves)
            for rows in (torch.stack([row for _, row in side]) for side in (own, reference))
        )
        overlaps = (ours[:, :, None] == theirs[:, None]).sum((1, 2)) / count
        return [Metric.mean("neighbour_overlap", overlaps, 1, chance=count / candidates)]

    def _nearest(self, queries: Tensor, documents: Tensor, count: int, among_themselves: bool) -> Tensor:
        """By the model's own measure of similarity."""
        found = []
        for places in torch.arange(len(queries)).split(256):
            scores = self.encoder.similarity(queries[places], documents)
            if among_themselves:
                scores[torch.arange(len(places)), places] = -torch.inf
            found.append(scores.topk(count).indices)
        return torch.cat(found)
