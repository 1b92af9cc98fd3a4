"""The choices that define a conversion."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Self

from ..errors import UserError, require_choice
from ..registry import CORES, DEEPEST, FORMATS, MIXERS, RUNTIME_FORMATS
from .effort import EFFORTS, Effort

NO_MIXER = "none"
BEFORE_MLP = "before-mlp"
INSERTIONS = (BEFORE_MLP, "sequence")
DTYPES = ("auto", "float32", "bfloat16", "float16")
PER_LAYER = ("mixer", "core", "keep", "depth", "bits")
DEFAULT_FORMAT, DEFAULT_BITS = "trellis", 4.0
PLAIN_FORMAT = "low-bit"  # It needs no mixer, suits any shape, and runs in other runtimes.
PRUNING_CORE = "sparse"  # what `keep` chooses
RUNTIME_BITS: dict[str | None, tuple[int, ...]] = {"onnx": (2, 4, 8)}  # the bit widths that each runtime multiplies by
_GGUF_BITS = 4.5  # the default there: rows that 256 does not divide have no smaller type
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Where the data is, and which part of it to take."""

    data: str | None = None
    eval_data: str | None = None
    data_config: str | None = None
    split: str | None = None
    eval_split: str | None = None
    text_column: str | tuple[str, ...] | None = None  # two for pairs
    label_column: str | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """Other choices for the layers that `targets` match. What it leaves as None comes from the recipe."""

    targets: tuple[str, ...]
    mixer: str | None = None
    core: str | None = None
    keep: float | None = None
    depth: int | None = None
    bits: float | None = None


@dataclasses.dataclass(frozen=True)
class Pruning:
    """The options of the cores that keep fewer parameters."""

    keep: float = 0.5


@dataclasses.dataclass(frozen=True)
class Quantization:
    """The options of the weight formats."""

    bits: float | None = DEFAULT_BITS
    size: int | None = None  # bytes
    runtime: str | None = None


@dataclasses.dataclass(frozen=True)
class Calibration(Inputs):
    effort: str = "default"
    calibration_tokens: int | None = None
    sample_share: float | None = None
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Recipe(Pruning, Quantization, Calibration):
    """Its fields are flat, as the flags and the YAML's keys are."""

    mixer: str = "bidiag"
    core: str = DEFAULT_FORMAT
    depth: int | None = None
    targets: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    insert: str | None = None
    revision: str | None = None
    dtype: str = "auto"

    def __post_init__(self) -> None:
        of_the_run = "effort", "calibration_tokens", "sample_share", "seed", "dtype", "runtime"
        for name in (*PER_LAYER, "size", "insert", *of_the_run):
            check_value(name, getattr(self, name), f"--{name.replace('_', '-')}")
        CORES[self.core].resolve_keep(self.keep)
        if self.runtime is not None and not self.quantizes:
            raise UserError("--runtime is for a quantized model, so it needs --bits or --size.")
        if self.quantizes and FORMATS[self.core].has_own_mixer and (self.mixer == NO_MIXER or self.runtime):
            other = "--mixer none" if self.mixer == NO_MIXER else f"--runtime {self.runtime}"
            raise UserError(f"--core {self.core} has a mixer built in, so {other} needs --core {PLAIN_FORMAT}.")
        if self.insert is not None:
            able = [name for name, mixer in MIXERS.items() if self.insert == BEFORE_MLP or mixer.along_sequence]
            require_choice(f"With --insert {self.insert}, --mixer", self.mixer, able)
            if (self.core, self.keep, self.rules) != (PRUNING_CORE, Recipe.keep, ()):
                raise UserError("--insert replaces nothing, so --core, --keep, --bits, --size and rules do not apply.")
        for rule in self.rules:
            if self.for_rule(rule).quantizes != self.quantizes:  # This checks its other choices too.
                raise UserError("the layers are all quantized, with `bits` or `size` at its top, or none is.")

    @property
    def quantizes(self) -> bool:
        return self.core in FORMATS

    @property
    def resolved_effort(self) -> Effort:
        effort = EFFORTS[self.effort]
        usual = effort.sample_share if self.quantizes or effort.reconstructs else 0.0
        return effort._replace(
            tokens=self.calibration_tokens or effort.tokens,
            for_each_channel=0 if self.calibration_tokens else effort.for_each_channel,
            gradient_share=effort.gradient_share if self.quantizes else 1.0,
            fills_up=self.sample_share != 0,
            depth=self.depth or effort.depth,
            sample_share=usual if self.sample_share is None else self.sample_share,
        )

    def for_rule(self, rule: Rule | None) -> Self:
        """The choices for a layer that `rule` matches."""
        return self._with({name: getattr(rule, name, None) for name in PER_LAYER}, rules=())

    def overridden(self, **flags: Any) -> Self:
        """A flag that is not None stands in place of the recipe's value, in every rule too."""
        flags = _completed(flags)
        if flags.keys() & {"bits", "size"} and not self.quantizes:
            flags.setdefault("core", self._format_for(flags))
        cleared: dict[str, Any] = {name: None for name in PER_LAYER if name in flags}
        if flags.keys() & {"keep", "bits", "size"} or (flags.get("core", self.core) in FORMATS) != self.quantizes:
            cleared |= {"bits": None} | ({"keep": None} if flags.get("core") in FORMATS else {})
        if self.quantizes and (flags.keys() & {"keep", "runtime"} or flags.get("mixer") == NO_MIXER):
            cleared["core"] = None
        if flags.get("core") in CORES and CORES[flags["core"]].resolve_keep(None):
            cleared["keep"] = None
        for rule in self.rules if "keep" in flags and "core" not in cleared else ():
            Recipe.of(core=rule.core, keep=flags["keep"])  # The rule's core may refuse it.
        base = self
        if self.data and located(flags.get("data")) not in (None, located(self.data)):  # These describe the old data.
            stale: dict[str, Any] = dict.fromkeys(("data_config", "split", "eval_split", "text_column", "label_column"))
            base = dataclasses.replace(self, **stale)
        return base._with(flags, rules=tuple(dataclasses.replace(rule, **cleared) for rule in self.rules))

    def _with(self, choices: dict[str, Any], rules: tuple[Rule, ...]) -> Self:
        """A choice of size, in any unit, stands in place of this recipe's."""
        choices = _completed(choices)
        core = choices.get("core") or self._core_for(choices)
        sizes: dict[str, Any] = {"bits": None, "size": None}
        if core in FORMATS and not choices.keys() & sizes.keys():
            sizes = {} if self.quantizes else {"bits": DEFAULT_BITS}
            if choices.get("runtime") == "gguf" != self.runtime and sizes.get("bits", self.bits) == DEFAULT_BITS:
                sizes = {"bits": _GGUF_BITS}
        if core not in FORMATS:
            choices.setdefault("runtime", None)
        if core in CORES and "core" in choices and (fixed := CORES[core].resolve_keep(None)):
            choices.setdefault("keep", fixed)
        return dataclasses.replace(self, **{**sizes, **choices, "core": core, "rules": rules})

    def _core_for(self, choices: dict[str, Any]) -> str:
        """Where the choices name none."""
        if choices.keys() & {"bits", "size"}:
            return self._format_for(choices)
        is_default = self.bits == DEFAULT_BITS and self.core in (DEFAULT_FORMAT, PLAIN_FORMAT)
        if self.quantizes and ("keep" in choices or ("insert" in choices and is_default)):
            return PRUNING_CORE
        return self._format_for(choices) if self.quantizes else self.core

    def _format_for(self, choices: dict[str, Any]) -> str:
        format = self.core if self.quantizes else DEFAULT_FORMAT
        is_plain = choices.get("mixer", self.mixer) == NO_MIXER or choices.get("runtime")
        return PLAIN_FORMAT if is_plain and FORMATS[format].has_own_mixer else format

    @classmethod
    def of(cls, rules: tuple[Rule, ...] = (), **choices: Any) -> Self:
        """Rules that keep parameters choose the sparse core, as `keep` does."""
        prunes = any(rule.keep or rule.core not in (None, *FORMATS) for rule in rules)
        if prunes and not choices.keys() & {"core", "bits", "size"}:
            choices["core"] = PRUNING_CORE
        return cls()._with(choices, rules)

    def to_json(self) -> dict[str, Any]:
        """With local data under its full path, so that the recipe works from any folder."""
        plain = dataclasses.asdict(self)
        plain.update(
            data=located(self.data), eval_data=located(self.eval_data), keep=None if self.quantizes else self.keep
        )
        for name in ("runtime", "sample_share"):
            if plain[name] is None:
                del plain[name]
        if isinstance(self.text_column, tuple):
            plain["text_column"] = list(self.text_column)
        rules = [{**rule, "targets": list(rule["targets"])} for rule in plain["rules"]]
        return {**plain, "targets": list(self.targets), "exclude": list(self.exclude), "rules": rules}


def _completed(choices: dict[str, Any]) -> dict[str, Any]:
    """Those that were made, with `size` in bytes."""
    choices = {name: value for name, value in choices.items() if value is not None}
    if len(sizes := [name for name in ("bits", "size", "keep") if name in choices]) > 1:
        raise UserError(f"Give --{sizes[0]} or --{sizes[1]}, not both.")
    if "size" in choices:
        choices["size"] = parse_size(choices["size"])
    if sizes == ["keep"] and choices.get("core") in FORMATS:
        raise UserError(f"--core {choices['core']} keeps every parameter. Give --bits or --size in place of --keep.")
    if sizes and sizes != ["keep"] and choices.get("core", DEFAULT_FORMAT) not in FORMATS:
        raise UserError(f"--{sizes[0]} quantizes. Leave out --core {choices['core']}, or give --keep.")
    return choices


def parse_size(size: Any) -> Any:
    """`60MB` or `1.5 GiB` as bytes. Anything else is left for `check_value`."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?([kmgt]i?)?b?", str(size).strip().lower())
    return int(float(found[1]) * _UNITS[found[2] or ""]) if found else size


def located(name: str | None) -> str | None:
    """A path in full, and a Hub id as it is."""
    return str(Path(name).absolute()) if name and os.path.exists(name) else name or None


def check_value(name: str, value: Any, label: str) -> None:
    choices = {"mixer": [*MIXERS, NO_MIXER], "core": CORES, "effort": EFFORTS, "insert": INSERTIONS, "dtype": DTYPES}
    choices["runtime"] = [*RUNTIME_FORMATS, *RUNTIME_BITS]
    ranges = {"depth": (1, DEEPEST), "calibration_tokens": (64, 2**22), "seed": (0, 2**63 - 1)}
    if value is None and (name == "bits" or getattr(Recipe, name) is None):
        return
    if name == "calibration_tokens" and value == 0:
        return
    if name in choices:
        require_choice(label, value, choices[name])
    elif name == "keep" and not (isinstance(value, int | float) and 0 < value <= 1):
        raise UserError(f"{label} is a fraction above 0 and at most 1, such as 0.5, not {value!r}.")
    elif name == "bits" and not (isinstance(value, int | float) and 0 < value <= 8):
        raise UserError(f"{label} is a number above 1 and at most 8, such as 4 or 3.5, not {value!r}.")
    elif name == "sample_share" and not (isinstance(value, int | float) and 0 <= value < 1):
        raise UserError(f"{label} is a fraction from 0 to below 1, such as 0.5, not {value!r}.")
    elif name == "size" and not isinstance(value, int):
        raise UserError(f"{label} is a size such as 60MB or 1.5GB, not {value!r}.")
    elif name in ranges and not (isinstance(value, int) and ranges[name][0] <= value <= ranges[name][1]):
        raise UserError("{} must be a whole number from {:,} to {:,}, not {!r}.".format(label, *ranges[name], value))
