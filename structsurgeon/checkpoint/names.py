"""Find a checkpoint's modules in the model that loads it, whose class may have another head, or be only one half."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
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

    def __init__(self, model: Any, stored: Mapping[str, str]) -> None:
        self.model, self.stored, self.rename = model, stored, renaming_on_load(model)

    @property
    def is_saved_class(self) -> bool:
        return type(self.model).__name__ in (self.model.config.architectures or ())

    def without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self.model.base_model_prefix}.")

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """This model's name for each of the saved modules that it has."""
        present = {name for name, _ in self.model.named_modules()}
        places = {name: next(filter(present.__contains__, self._candidates(name)), None) for name in names}
        return {name: place for name, place in places.items() if place}

    def located(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """`saved` under this model's names. Only another class than the saved one may lack a module."""
        places, own_class = self.find(saved), type(self.model).__name__
        if self.is_saved_class and (absent := saved.keys() - places.keys()):
            raise UserError(f"The checkpoint names the layer {min(absent)}, which {own_class} does not have.")
        return {place: saved[name] for name, place in places.items()}

    def _candidates(self, name: str) -> Iterator[str]:
        renamed = (self.rename(each + _TENSOR).removesuffix(_TENSOR) for each in (self.stored.get(name, name), name))
        for each in chain([name], renamed):
            yield from (each, self.without_prefix(each), f"{self.model.base_model_prefix}.{each}")
