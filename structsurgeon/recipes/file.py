"""Recipes as YAML: the shipped ones, a user's own, and the one in each checkpoint."""

import dataclasses
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, suggest
from .recipe import PLAIN_FORMAT, PRUNING_CORE, Recipe, Rule, check_value, parse_size

RECIPE = "recipe.yaml"
RECIPE_VERSION = 3
_LARGEST, _DEEPEST = 2**16, 4  # bytes, and levels of lists and mappings
_NUMBERS: dict[str, Any] = {
    "keep": float,
    "bits": float,
    "sample_share": float,
    "size": parse_size,
    "depth": int,
    "seed": int,
    "calibration_tokens": int,
    "version": int,
}


def shipped() -> dict[str, str]:
    """The text of each recipe that comes with the package, by its name."""
    files = sorted(resources.files("structsurgeon.patches").iterdir(), key=lambda file: file.name)
    return {file.name[:-5]: file.read_text(encoding="utf-8") for file in files if file.name.endswith(".yaml")}


def read_recipe(patch: str | None) -> Recipe:
    """A shipped recipe's name, a file, or a checkpoint's folder. None gives the defaults."""
    if patch is None:
        return Recipe()
    if patch in shipped():
        return _parse(shipped()[patch], patch)
    file = Path(patch) / RECIPE if Path(patch).is_dir() else Path(patch)
    try:
        with file.open("rb") as stream:
            content = stream.read(_LARGEST + 1)
    except OSError as error:
        hint = suggest(patch, shipped()) or " `structsurgeon patches` lists the names."
        raise UserError(
            f"--patch {patch} is no shipped recipe, and {file} cannot be read: {error.strerror}.{hint}"
        ) from None
    if len(content) > _LARGEST:
        raise UserError(f"{file} is too large for a recipe: the limit is {_LARGEST:,} bytes.")
    return _parse(content, str(file))


def write_recipe(folder: Path, recipe: dict[str, Any]) -> None:
    """From `Recipe.to_json`."""

    def chosen(choices: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in choices.items() if value not in (None, [])}

    choices = chosen({"version": RECIPE_VERSION, **recipe, "rules": [*map(chosen, recipe.get("rules", ()))]})
    heading = "# To convert again: structsurgeon convert ORIGINAL --patch THIS_FILE\n"
    (folder / RECIPE).write_text(heading + yaml.safe_dump(choices, sort_keys=False), encoding="utf-8")


def _parse(content: str | bytes, name: str) -> Recipe:
    try:
        _require_shallow(content)
        root = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            raise UserError("it is empty.")
        choices = _mapping(root, Recipe)
        if choices.pop("version", 1) < 3:  # These have other defaults.
            choices.setdefault("core", PLAIN_FORMAT if choices.keys() & {"bits", "size"} else PRUNING_CORE)
        return Recipe.of(**choices)
    except yaml.MarkedYAMLError as error:
        line = 1 + getattr(error.problem_mark, "line", 0)
        hint = " Put a pattern that starts with * in quotes." if "alias" in str(error) else ""
        raise UserError(f"In the recipe {name}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UserError) as error:
        raise UserError(f"In the recipe {name}, {error}") from None


def _require_shallow(content: str | bytes) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST:
            raise UserError(f"{_place(event)}: a recipe nests at most {_DEEPEST} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            raise UserError(f"{_place(event)}: a recipe has no aliases. Put a pattern that starts with * in quotes.")


def _mapping(node: yaml.Node, kind: type[Recipe] | type[Rule]) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{_place(node)}: expected keys with values, such as `keep: 0.5`.")
    known = [field.name for field in dataclasses.fields(kind)] + ["version"] * (kind is Recipe)
    choices: dict[str, Any] = {}
    for key, value in sorted(node.value, key=lambda entry: entry[0].value != "version"):
        name = _text(key).replace("-", "_")
        if name not in known:
            hint = suggest(name, known) or f" The keys are {', '.join(known)}."
            raise UserError(f"{_place(key)}: a {kind.__name__.lower()} has no key {key.value!r}.{hint}")
        if name in choices:
            raise UserError(f"{_place(key)}: {name} is given twice.")
        choices[name] = None if value.tag.endswith(":null") else _value(name, value)
    if kind is Rule and not choices.get("targets"):
        raise UserError(f"{_place(node)}: a rule needs `targets`.")
    return {name: value for name, value in choices.items() if value is not None}


def _value(name: str, node: yaml.Node) -> Any:
    """Scalars are read as text and converted by their key, since YAML would take the core `2:4` for 124."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if name == "rules":
        return tuple(Rule(**_mapping(item, Rule)) for item in items)
    if name in ("targets", "exclude") or (name == "text_column" and len(items) > 1):
        return tuple(map(_text, items))
    text = _text(node)
    try:
        value = _NUMBERS.get(name, str)(text)
    except ValueError:
        value = text
    if name != "version":
        check_value(name, value, f"{_place(node)}: {name}")
    elif value not in range(1, RECIPE_VERSION + 1):
        raise UserError(
            f"its version is {value}, and this structsurgeon reads up to {RECIPE_VERSION}. Upgrade structsurgeon."
        )
    return value


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{_place(node)}: expected a single value.")
    return node.value


def _place(node: Any) -> str:
    return f"line {node.start_mark.line + 1}"
