"""Run an exported file."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ...errors import explained
from ...models.source import Source
from . import FILES
from .interface import PAST, PRESENT, positions


class Exported:
    """A file in ONNX Runtime, with as much of a transformers model as timing and measuring need."""

    generation_config: Any = None
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would slow the other model.
        options.log_severity_level = 4  # An error is raised as well as logged.
        with explained(f"ONNX Runtime cannot open {file}", Exception):
            self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.shapes = {each.name: each.shape for each in self.session.get_inputs()}
        self.stored_bytes = sum(each.stat().st_size for each in (file, Path(f"{file}_data")) if each.exists())
        self.names = [each.name for each in self.session.get_outputs()]

    @classmethod
    def of(cls, source: Source) -> Self:
        name, file = next((name, file) for name in FILES if (file := source.fetch(name)))
        source.fetch(f"{name}_data")
        return cls(file)

    def __call__(self, **inputs: Any) -> ModelOutput:
        outputs = self._run(self._feed(inputs))
        return ModelOutput(zip(self.names, map(torch.from_numpy, outputs), strict=True))

    forward = __call__

    def step(self, ids: Tensor, mask: Tensor, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        """A decoder's outputs for the newest `ids`, from its `earlier` ones. The mask covers all tokens."""
        past = {name.replace(PRESENT, PAST): tensor for name, tensor in earlier.items()}
        return self(input_ids=ids, attention_mask=mask, **past)

    def generate(self, ids: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
        """Greedy, and with no stop. Torch is left out of the loop, where it would add a tenth to a token's time."""
        feed, written = self._feed({"input_ids": ids, "attention_mask": attention_mask}), [ids.numpy()]
        names = [name.replace(PRESENT, PAST) for name in self.names]
        for _step in range(self.generation_config.max_new_tokens):
            feed |= zip(names, self._run(feed), strict=True)
            written.append(new := feed.pop("logits")[:, -1:].argmax(-1))
            mask = np.concatenate([feed["attention_mask"], np.ones_like(new)], 1)
            latest = {"input_ids": new, "attention_mask": mask, "position_ids": mask.sum(1, keepdims=True) - 1}
            feed |= {name: value for name, value in latest.items() if name in feed}
        return torch.from_numpy(np.concatenate(written, 1))

    def _feed(self, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        """An input that the graph lacks is passed by. The cache starts empty, and all tokens are of type 0."""
        if "attention_mask" in inputs:
            inputs.setdefault("position_ids", positions(inputs["attention_mask"])[:, -inputs["input_ids"].shape[1] :])
        feed = {name: np.asarray(inputs[name]) for name in self.shapes if name in inputs}
        for name in self.shapes.keys() - feed.keys():
            ids, shape = feed["input_ids"], self.shapes[name]
            empty = name.startswith(PAST)
            feed[name] = np.zeros((len(ids), shape[1], 0, shape[3]), np.float32) if empty else np.zeros_like(ids)
        return feed

    def _run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        with explained("ONNX Runtime cannot run the graph", Exception):
            return self.session.run(None, feed)
