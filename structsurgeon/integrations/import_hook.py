"""Import one module as soon as another has been imported."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower = trigger, follower

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self.trigger else []
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), import_module(self.follower))
        return spec


def import_after(trigger: str, follower: str) -> None:
    """`follower` must need no module that imports `trigger`: it would find that one half made."""
    if trigger in sys.modules:
        import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))
