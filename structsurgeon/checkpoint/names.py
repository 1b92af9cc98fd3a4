"""Find a checkpoint's modules in the model that loads it, whose class may have another head, or be only one half."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError
from ..integrations.transformers import as_saved, renaming_on_load

_TENSOR = ".structsurgeon"  # transformers renames tensors, so a module's name is that of a made-up tensor in it.


def stored_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each of these modules whose tensors have other names in the files, its name there."""
    probes = {name: torch.empty(0, device="meta") for name in names}
    saved = as_saved(model, {name + _TENSOR: probe for name, probe in probes.items()})
    keys = {id(probe): key.removesuffix(_TENSOR) for key, probe in saved.items()}
    return {name: keys[id(probe)] for name, probe in probes.items() if keys.get(id(probe), name) != name}


class Names:
    """A module goes where transformers will put its tensors."""

    def __init__(self, model: Any, stored: Mapping[str, str], folder: Path | None = None) -> None:
        self.model, self.stored, self.folder, self.rename = model, stored, folder, renaming_on_load(model)

    @property
    def is_saved_model(self) -> bool:
        """Of the saved class, and given no option that adds or drops modules, as `add_cross_attention` does."""
        config = self.model.config
        if type(self.model).__name__ not in (config.architectures or ()):
            return False
        if self.folder is None or not (self.folder / "config.json").exists():
            return True
        with torch.device("meta"):
            saved, own = (type(self.model)(each) for each in (config.from_pretrained(self.folder), deepcopy(config)))
        return saved.state_dict().keys() == own.state_dict().keys()

    def without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self.model.base_model_prefix}.")

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """This model's name for each of the saved modules that it has."""
        present = {name for name, _ in self.model.named_modules()}
        places = {name: next(filter(present.__contains__, self._candidates(name)), None) for name in names}
        return {name: place for name, place in places.items() if place}

    def located(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """`saved` under this model's names. Only another model than the saved one may lack a module."""
        places, own_class = self.find(saved), type(self.model).__name__
        if (absent := saved.keys() - places.keys()) and self.is_saved_model:
            raise UserError(f"The checkpoint names the layer {min(absent)}, which {own_class} does not have.")
        return {place: saved[name] for name, place in places.items()}

    def _candidates(self, name: str) -> Iterator[str]:
        renamed = (self.rename(each + _TENSOR).removesuffix(_TENSOR) for each in (self.stored.get(name, name), name))
        for each in chain([name], renamed):
            yield from (each, self.without_prefix(each), f"{self.model.base_model_prefix}.{each}")
