"""The mixers and cores by name. The command line lists the names, so a class is imported only when it is looked up."""

import pkgutil
from collections import UserDict
from typing import Any


class _Registry(UserDict):
    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.data[name]}")


MIXERS = _Registry(
    {
        "bidiag": "mixers.bidiag:Bidiag",
        "vardim": "mixers.vardim:VarDim",
        "capacitance": "mixers.capacitance:Capacitance",
        "sprugnoli": "mixers.sprugnoli:Sprugnoli",
    }
)
CORES = _Registry(
    {
        "sparse": "nn.cores.sparse:Sparse",
        "2:4": "nn.cores.two_four:TwoFour",
        "lu": "nn.cores.lu:LU",
        "diagonal": "nn.cores.diagonal:Diagonal",
        "low-bit": "nn.cores.quantized:Quantized",
    }
)
DEEPEST, WIDEST = 64, 2**20  # The most factors and channels that a recipe or a checkpoint may declare.
METHOD = "structsurgeon"  # The `quant_method` under which transformers knows our checkpoints.
STUB = "structsurgeon_loader.py"  # what `add-loader` puts into a checkpoint
