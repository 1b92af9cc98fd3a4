"""Upload a checkpoint to the Hugging Face Hub."""

import copy
import shlex
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, get_token
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedModel

from ..errors import UserError, first_line
from ..models.source import Source
from ..report.card import CARD, model_card
from ..report.schema import Report
from .folder import CONFIG, written_by_us
from .save import read_report, save_checkpoint
from .side_files import find_side_files

# A loaded model and its tokenizer may have been changed, so these files of its source could contradict them.
_SAVED_FROM_MEMORY = r"(generation|tokenizer|\w*processor)(_config)?\.json|\w+_tokens(_map)?\.json|.*chat_template.*"


def require_access(repo: str, token: str | bool | None = None) -> None:
    """Find out before the long work what would stop an upload."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"{repo!r} cannot name a repository: {error}") from None
    if not (isinstance(token, str) or get_token()):
        raise UserError("Pushing needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    try:
        account = HfApi(token=token).whoami()
    except Exception as error:  # The client raises the errors of whichever HTTP library it is built on.
        raise UserError(f"The Hub did not accept the token: {first_line(error)}") from None
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("The Hugging Face token can only read. Log in with one that can write.")


def push(folder: Path, repo: str, *, private: bool = False) -> dict[str, Any]:
    """Upload the files that we wrote in `folder`, and no others, in one commit."""
    if not (written_by_us(folder) and (folder / "config.json").exists()):
        Source(str(folder)).record()
        raise UserError(f"{folder} has no report.json. Load the model in Python, and call its `push_to_hub`.")
    try:
        commit = _upload(folder, repo, private=private or None)
    except UserError:
        raise
    except Exception as error:
        retry = shlex.join(["structsurgeon", "push", str(folder), repo, *["--private"] * private])
        message = f"The upload failed: {first_line(error)}\nThe checkpoint is safe in {folder}. To try again:"
        raise UserError(f"{message}\n  {retry}") from None
    return {"repo": repo, "url": commit.commit_url}


def push_model(
    model: PreTrainedModel, repo_id: str, *, private: bool | None = None, token: str | bool | None = None, **commit: Any
) -> CommitInfo:
    """A converted model's `push_to_hub`: as in transformers, and with the tokenizer, the report and the card."""
    if unknown := commit.keys() - {"commit_message", "commit_description", "revision", "create_pr"}:
        raise UserError(f"A converted model's push_to_hub does not take {', '.join(sorted(unknown))}.")
    require_access(repo_id, token)
    loader, record = model.hf_quantizer, model.hf_quantizer.quantization_config
    origin = Source(model.name_or_path, record.recipe.get("revision") if loader.report else None)
    report: Report = (
        copy.deepcopy(loader.report) or read_report(origin) or {"source": record.source, "recipe": record.recipe}
    )
    with tempfile.TemporaryDirectory() as folder:
        processor = loader.processor or (origin.processor() if origin.name else None)
        side_files = find_side_files(origin).without(_SAVED_FROM_MEMORY) if origin.fetch(CONFIG) else None
        save_checkpoint(model, processor, report, Path(folder), side_files)
        return _upload(Path(folder), repo_id, private=private, token=token, **commit)


def _upload(folder: Path, repo: str, *, private: bool | None, token: Any = None, **commit: Any) -> CommitInfo:
    api = HfApi(token=token)
    repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
    if private and not api.repo_info(repo).private:  # `private` counts only for a new repository.
        raise UserError(f"{repo} exists and is public, so nothing was uploaded. Make it private, or choose a new name.")
    files: dict[str, Path | bytes] = {name: folder / name for name in sorted(written_by_us(folder))}
    report = read_report(Source(str(folder)))
    if report and CARD in files:  # The card tells how to load the repository, unless the user has rewritten it.
        as_written = model_card(report, folder, folder.resolve().name)
        if (folder / CARD).read_text(encoding="utf-8") == as_written:
            files[CARD] = model_card(report, folder, repo).encode()
    if commit.get("revision") and not commit["revision"].startswith("refs/pr"):
        api.create_branch(repo, branch=commit["revision"], exist_ok=True)
    commit["commit_message"] = commit.get("commit_message") or "Upload a model converted by structsurgeon"
    return api.create_commit(repo, [CommitOperationAdd(name, content) for name, content in files.items()], **commit)
