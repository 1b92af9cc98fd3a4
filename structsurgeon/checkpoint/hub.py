"""Upload a checkpoint to the Hugging Face Hub."""

import copy
import logging
import re
import shlex
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedModel

from ..errors import UserError, explained, first_line
from ..models.source import Source
from ..report.schema import Report
from .folder import CONFIG, REPORT, listed_in_report
from .public import public_files, require_whole
from .save import read_report, save_checkpoint
from .side_files import find_side_files, matching
from .tensors import parameters_digest

logger = logging.getLogger(__name__)

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")
# A loaded model and its tokenizer may have been changed, so these files of its source could contradict them.
_SAVED_FROM_MEMORY = r"(generation|tokenizer|\w*processor)(_config)?\.json|\w+_tokens(_map)?\.json|.*chat_template.*"


def require_access(repo: str, *, private: bool | None = None, token: Any = None, write: bool = True) -> str:
    """The repository's full name. It is created if need be: only the Hub can tell what a token may do."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"{repo!r} cannot name a repository: {error}") from None
    if not (isinstance(token, str) or get_token()):
        raise UserError("Pushing needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    # The client raises the errors of whichever HTTP library it is built on.
    with explained(f"The Hub did not accept the token for {repo}", Exception, cause=_reason):
        repo = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
        try:
            api.auth_check(repo, write=write)  # Creating passes for any repository that exists.
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):  # The upload itself will meet any other trouble.
                raise
        if private and not api.repo_info(repo).private:  # `private` counts only for a new repository.
            raise UserError(f"{repo} exists and is public. Make it private, or choose a new name.")
    return repo


def push(folder: Path, repo: str, *, private: bool = False, add_files: Collection[str] = ()) -> dict[str, Any]:
    """Upload the files that we wrote in `folder`, and those that `add_files` names, in one commit."""
    require_whole(folder)
    checkpoint = Source(str(folder))
    added = matching(add_files, checkpoint.listing()[0], checkpoint)
    try:
        commit = _upload(folder, require_access(repo, private=private), added)
    except Exception as error:
        options = [*["--private"] * private, *(f"--add-file={pattern}" for pattern in add_files)]
        retry = shlex.join(["structsurgeon", "push", str(folder), repo, *options])
        message = f"The upload failed: {_reason(error)}\nThe checkpoint is safe in {folder}. To try again:"
        raise UserError(f"{message}\n  {retry}") from None
    return {"repo": repo, "url": commit.commit_url}


def push_model(
    model: PreTrainedModel,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    add_files: str | Iterable[str] = (),
    **commit: Any,
) -> CommitInfo:
    """A converted model's `push_to_hub`: as in transformers, and with the tokenizer, the report and the card."""
    if unknown := commit.keys() - {"commit_message", "commit_description", "revision", "create_pr"}:
        raise UserError(f"A converted model's push_to_hub does not take {', '.join(sorted(unknown))}.")
    repo = require_access(repo_id, private=private, token=token, write=not commit.get("create_pr"))
    loader, record = model.hf_quantizer, model.hf_quantizer.quantization_config
    origin = Source(model.name_or_path, record.recipe.get("revision") if loader.report else None)
    report = _report_of(model, origin)
    with tempfile.TemporaryDirectory() as folder:
        processor = loader.processor or (origin.processor() if origin.name else None)
        inputs = [record.recipe.get("data"), record.recipe.get("eval_data")]
        patterns = [add_files] if isinstance(add_files, str) else [*add_files]
        has_files = patterns or origin.fetch(CONFIG)
        side_files = find_side_files(origin, inputs, patterns).without(_SAVED_FROM_MEMORY) if has_files else None
        save_checkpoint(model, processor, report, Path(folder), side_files)
        require_whole(Path(folder))
        return _upload(Path(folder), repo, token=token, **commit)


def _report_of(model: PreTrainedModel, origin: Source) -> Report:
    """Without its scores and sizes, if the model has been changed since they were measured."""
    loader, record = model.hf_quantizer, model.hf_quantizer.quantization_config
    bare: Report = {"source": record.source, "recipe": record.recipe}
    if (report := copy.deepcopy(loader.report) or read_report(origin)) is None:
        return bare
    measured = loader.measured or parameters_digest(type(model).from_pretrained(origin.name, dtype=model.dtype))
    return report if parameters_digest(model) == measured else {**bare, "source_card": report.get("source_card", {})}


def _upload(folder: Path, repo: str, added: Collection[str] = (), *, token: Any = None, **commit: Any) -> CommitInfo:
    api, revision = HfApi(token=token), commit.get("revision")
    if revision and not revision.startswith("refs/pr"):
        api.create_branch(repo, branch=revision, exist_ok=True)
    commit["commit_message"] = commit.get("commit_message") or "Upload a model converted by structsurgeon"
    with tempfile.TemporaryDirectory() as scratch:
        files = public_files(folder, repo, Path(scratch), added)
        if stale := sorted(_earlier_files(api, repo, revision) - {*files}):
            logger.warning("This commit deletes %s from %s, whose history keeps them.", ", ".join(stale), repo)
        operations = [CommitOperationDelete(name) for name in stale]
        return api.create_commit(repo, [*operations, *map(CommitOperationAdd, files, files.values())], **commit)


def _earlier_files(api: HfApi, repo: str, revision: str | None) -> set[str]:
    """Those of an earlier push, and any that transformers would load in place of the new weights, or on top."""
    there = set(api.list_repo_files(repo, revision=revision))
    with tempfile.TemporaryDirectory() as scratch:
        if REPORT in there:
            api.hf_hub_download(repo, REPORT, revision=revision, local_dir=scratch)
        pushed = listed_in_report(Path(scratch), "files")
    return {name for name in there if name in pushed or _WEIGHTS.fullmatch(name)}


def _reason(error: Exception) -> str:
    """The client's own message begins with the status and the address, and puts the server's words last."""
    for each in (error, error.__cause__):  # The failed upload of a large file is wrapped.
        if said := getattr(each, "server_message", None):
            return str(error) if isinstance(error, UserError) else " ".join(said.splitlines())
    return first_line(error)
