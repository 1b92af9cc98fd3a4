"""The runtime that `--runtime` names, where a conversion writes that runtime's own files."""

from pathlib import Path

from transformers import PreTrainedModel

from ..errors import UserError
from ..export.gguf.built_in import built_in_layout
from ..export.gguf.folder import GGUF
from ..export.gguf.layout import refused_model
from ..export.gguf.template import layout_like
from ..models.sentence import open_encoder
from ..models.source import Source
from ..recipes.recipe import Recipe
from ..surgery.runtime import Runtime


def require_template(recipe: Recipe, like: str) -> None:
    if recipe.runtime != GGUF.name:
        raise UserError("--like gives the template of a GGUF file, so it needs --runtime gguf.")
    if not Path(like).is_file():
        raise UserError(f"--like {like} is no file.")
    if recipe.resolved_effort.reconstructs:
        raise UserError(f"--effort {recipe.effort} trains the norms, which --like copies. Choose another effort.")


def open_runtime(source: Source, model: PreTrainedModel, recipe: Recipe, like: str | None) -> Runtime | None:
    """The model may be on the meta device, unless there is a template to find its weights in."""
    if recipe.runtime == "vllm":
        from ..export.vllm import VLLM  # Its library takes a second to import.

        return VLLM(model)
    if recipe.runtime != GGUF.name:
        return None
    name = source.base_name
    if like is not None:
        return GGUF(model, layout_like(Path(like), model), name)
    processor, encoder = source.processor(), open_encoder(source)
    layout = built_in_layout(model, getattr(processor, "tokenizer", processor), encoder, name)
    if encoder is None and not model.can_generate() and source.fetch("modules.json"):
        raise refused_model("its modules.json does not open as a SentenceTransformer, so its pooling is unknown")
    return GGUF(model, layout, name)
