"""The report, as `report.json` holds it and `structsurgeon.convert` returns it. docs/formats.md explains the keys."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, Required, TypedDict

REPORT_VERSION = 1
AGREEMENTS = ("agreement", "against_original", "overlap", "explained_variance")  # how those scores' names end
RUINED = "This model is too damaged to use without training."


class Change(TypedDict):
    before: float
    after: float


class Estimate(TypedDict):
    """One metric's score. None stands for what was not measured."""

    metric: str | None
    before: float | None
    after: float | None
    interval: NotRequired[list[float] | None]
    difference_interval: NotRequired[list[float] | None]
    samples: NotRequired[int]
    lower_is_better: NotRequired[bool]
    chance: NotRequired[float]


class Quality(Estimate):
    """The headline metric, and any others."""

    data: str | None
    divergence: float | None
    agreement: float | None
    figures: NotRequired[list[Estimate]]


class Layer(TypedDict):
    name: str
    shape: list[int]
    mixer: str
    depth: int
    depths: NotRequired[list[int]]
    core: str | None
    values: int
    bits: NotRequired[float]
    error: NotRequired[float]


class Contribution(TypedDict):
    layers: list[str]
    error_ratio: float
    equal_values: bool


class Search(TypedDict):
    option: str
    limit: float
    keep: NotRequired[float]
    bits: NotRequired[float]
    tries: list[dict[str, float]]


class Onnx(TypedDict):
    version: NotRequired[int]  # of the folder. Version 1 has neither this nor `last_logits`.
    last_logits: NotRequired[bool]
    bytes: Change
    products: str
    differences: dict[str, float]
    inputs: list[str]
    outputs: list[str]
    notes: list[str]


class GGUFFile(TypedDict):
    file: str
    use: str  # "chat", "complete" or "embed"


class Forecast(TypedDict):
    """What a conversion will take on this machine. Sizes are peaks, in bytes, and what is not known is None."""

    tokens: int  # of calibration
    seconds: int | None
    stages: dict[str, float] | None  # seconds, by the labels of the progress bars
    memory: int | None
    working_memory: int | None  # without the original's weights, which the system can drop and read again
    disk: int
    statistics: int  # the part of the disk that --cache moves


class Report(TypedDict, total=False):
    """A dry run's has only what follows from shapes. A model from `save_pretrained` gives only the required keys."""

    report_version: int
    source: Required[str | None]
    recipe: Required[dict[str, Any]]
    values: Change
    targeted_values: Change
    bytes: Change
    bits: Change
    low_bit_bytes: int
    forecast: Forecast  # in a dry run
    layers: list[Layer]
    skipped: list[dict[str, Any]]
    calibration: dict[str, Any] | None
    quality: Quality
    samples: dict[str, str] | None
    speed: dict[str, Any] | None
    search: Search
    mixer_contribution: Contribution | None
    warnings: list[str]
    left_out: dict[str, list[str]]
    source_card: dict[str, Any]
    seconds: float
    training: list[dict[str, Any]]
    exported: bool
    onnx: Onnx
    gguf: GGUFFile
    files: list[str]
    added_files: list[str]
    digests: dict[str, str]


def estimates_of(quality: Quality) -> list[Estimate]:
    return [quality, *quality.get("figures", ())]


def set_bytes(report: Report, before: float, after: float) -> None:
    """And the bits per parameter of the original, which follow from them."""
    report["bytes"], count = {"before": before, "after": after}, report["values"]["before"]
    report["bits"] = {"before": round(8 * before / count, 4), "after": round(8 * after / count, 4)}


def to_json(result: Mapping[str, Any], indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=indent)
