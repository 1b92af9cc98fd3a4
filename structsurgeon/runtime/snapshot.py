"""Tell whether a model is as it was. This runs for every token, so its loops are all inside Python's built-ins."""

from itertools import repeat
from operator import contains, is_
from typing import Any

from torch import Tensor, nn

from ..integrations.pytorch import hooks_of, members_of
from ..kernels.cpu.library import PLAIN
from ..nn.linear import StructuredLinear
from .blocks import SETTINGS, functions_of, own_classes


class Snapshot:
    """Of its config, its hooks, its modules, and where the tensors of `fused` lie. It keeps those alive."""

    def __init__(self, model: Any, fused: list[nn.Module]) -> None:
        config, read = vars(model.config), {module for each in fused for module in each.modules()}
        layers = {part for each in read if isinstance(each, StructuredLinear) for part in each.modules()}
        self._counted: list[Any] = [config]
        self._attributes = [vars(each) for each in model.modules() if each is not model]
        entries = [(vars(model), "config"), *((config, name) for name in config)]
        for module in model.modules():
            children, parameters, buffers = members_of(module)
            holders: list[Any] = [*hooks_of(module), children, *((parameters, buffers) if module in read else ())]
            self._counted += hooks_of(module)
            if isinstance(module, StructuredLinear | nn.ModuleList):  # Others make no use of a new member.
                self._counted += children, parameters
            entries += [(holder, name) for holder in holders for name in holder]
            settings = () if module in layers else ("training", *SETTINGS)
            entries += [(vars(module), name) for name in settings if name in vars(module)]
        self._holders, self._names = zip(*entries, strict=True)
        self._values: list[Any] = [*map(dict.get, self._holders, self._names)]
        self._tensors = [each for each in self._values if type(each) in PLAIN]
        self._kept = [each.detach() for each in self._tensors]  # So no other tensor can come to have an address.
        self._classes = own_classes(model)
        self._state = self._measure()

    def holds(self) -> bool:
        return all(map(is_, map(dict.get, self._holders, self._names), self._values)) and self._measure() == self._state

    def _measure(self) -> list[Any]:
        replaced = map(contains, self._attributes, repeat("forward"))
        addresses = map(Tensor.data_ptr, self._tensors)
        return [*map(len, self._counted), *addresses, *replaced, *functions_of(self._classes)]
