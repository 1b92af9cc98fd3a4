"""The mixers, formats and cores by name. The command line lists the names, so a class is imported only on lookup."""

import pkgutil
from collections import UserDict
from typing import Any


class _Registry(UserDict):
    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.data[name]}")


class _Cores(_Registry):
    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name)(name) if name in FORMATS else super().__getitem__(name)


MIXERS = _Registry(
    {
        "bidiag": "mixers.bidiag:Bidiag",
        "vardim": "mixers.vardim:VarDim",
        "capacitance": "mixers.capacitance:Capacitance",
        "sprugnoli": "mixers.sprugnoli:Sprugnoli",
    }
)
FORMATS = _Registry({"trellis": "formats.trellis:Trellis", "low-bit": "formats.grouped:Grouped"})
# Those in which a conversion writes a runtime's own files, by the runtime's name.
RUNTIME_FORMATS = _Registry({"gguf": "formats.blocks:GGUFBlocks", "vllm": "formats.blocks:VLLMBlocks"})
CORES = _Cores(
    {
        "sparse": "nn.cores.sparse:Sparse",
        "2:4": "nn.cores.two_four:TwoFour",
        "lu": "nn.cores.lu:LU",
        "diagonal": "nn.cores.diagonal:Diagonal",
        **dict.fromkeys(FORMATS, "nn.cores.quantized:core_of"),
    }
)
DEEPEST, WIDEST = 64, 2**20  # The most factors and channels that a recipe or a checkpoint may declare.
METHOD = "structsurgeon"  # The `quant_method` under which transformers knows our checkpoints.
STUB = "structsurgeon_loader.py"  # what `add-loader` puts into a checkpoint
MODELFILE = "Modelfile"  # for Ollama, beside a GGUF file
NEEDS_IMPORT = "run `import structsurgeon` before you load this model"  # transformers quotes it from config.json.
