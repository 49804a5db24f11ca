"""Find a checkpoint on the hub or on disk, and say which version of it is there."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import httpx
from safetensors import SafetensorError, safe_open

from circutils.errors import InputError
from circutils.io.files import digest

ADAPTER = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_CONVERTER = "SFconvertbot"
_NEEDED = ["model*.safetensors", "*.json", "*.txt", "*.model", "*.spm", "*.jinja"]


def locate(name: str, *, offline: bool = False) -> tuple[str, str | None]:
    """The folder or hub id that `name` stands for and, on the hub, its commit.

    A hub id may end in `@revision`. Without a network, or if `offline`, the cached revision is used.
    """
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file() or (folder / ADAPTER).is_file():
        return str(folder), None
    repository, _, wanted = name.partition("@")
    try:
        config = hf_hub_download(repository, "config.json", revision=wanted or None, local_files_only=offline)
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if offline and isinstance(error, errors.LocalEntryNotFoundError) and not folder.is_dir():
            raise InputError("not downloaded yet") from None
        raise InputError(_advice(name, error)) from None
    return repository, Path(config).parent.name


def _advice(name: str, error: Exception) -> str:
    if Path(name).is_dir():
        return f"The folder {name!r} has no config.json: give a folder written by `save_pretrained`."
    if isinstance(error, errors.RevisionNotFoundError):
        repository, _, wanted = name.partition("@")
        return f"{repository} has no revision {wanted!r}: give one of its branches, tags or commits."
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The model {name!r} is gated: accept its terms at https://huggingface.co/{name} "
            "and run `hf auth login`."
        )
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if status not in (401, 403, 404) and isinstance(error, OSError):
        return (
            f"The model {name!r} is not in the cache and huggingface.co cannot be reached: "
            "connect once to download it, or give a local folder."
        )
    return (
        f"There is no model {'or revision ' * ('@' in name)}{name!r} in a local folder or open to you on huggingface.co: "
        "check the spelling, or run `hf auth login` if it is private."
    )


def weights_commit(repository: str, commit: str) -> str:
    """`commit` if it has safetensors weights. Otherwise that of the hub's own conversion of its pickled ones."""
    for name in _WEIGHTS:
        try:
            hf_hub_download(repository, name, revision=commit)
            return commit
        except errors.EntryNotFoundError:
            continue
    try:
        converted = _conversion(repository, commit)
    except OSError, httpx.TransportError:
        converted = _cached_conversion(repository)
    if converted is None:
        raise InputError(
            f"No safetensors weights of {repository} were found, and pickles are never read: check the connection, "
            "give a revision that has them as NAME@REVISION, or give a folder written by `save_pretrained`."
        )
    return converted


def _conversion(repository: str, commit: str) -> str | None:
    """A pull request by the hub's conversion bot, made from the very weights that `commit` has."""
    api = HfApi()

    def pickles(revision: str) -> set[str | None]:
        files = api.model_info(repository, revision=revision, files_metadata=True).siblings or []
        return {file.blob_id for file in files if file.rfilename.endswith(".bin")}

    for request in api.get_repo_discussions(repository, author=_CONVERTER, discussion_type="pull_request"):
        if (
            request.author == _CONVERTER
            and request.git_reference
            and pickles(request.git_reference) == pickles(commit)
        ):
            # Asking by name leaves that name in the cache, where it is found again without a network.
            return Path(
                hf_hub_download(repository, "config.json", revision=request.git_reference)
            ).parent.name
    return None


def _cached_conversion(repository: str) -> str | None:
    with suppress(errors.CacheNotFound):
        revisions = [
            found for repo in scan_cache_dir().repos if repo.repo_id == repository for found in repo.revisions
        ]
        converted = [
            found.commit_hash
            for found in revisions
            if any(ref.startswith("refs/pr/") for ref in found.refs)
            and any(file.file_name in _WEIGHTS for file in found.files)
        ]
        if len(converted) == 1:
            return converted[0]
    return None


def download(name: str) -> Path:
    """The folder of a checkpoint, with all that loading it needs. Weights that were cut short are fetched again."""
    source, commit = locate(name)
    if base := adapter_base(source):
        return download(base)
    folder = Path(source)
    weights = folder
    if commit:
        fetch = partial(snapshot_download, source, allow_patterns=_NEEDED, ignore_patterns="*/*")
        folder = Path(fetch(revision=commit))
        commit = weights_commit(source, commit)
        weights = Path(fetch(revision=commit))
    index = weights / "model.safetensors.index.json"
    parts = (
        json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    )
    for path in (weights / part for part in sorted(set(parts))):
        if not path.is_file():
            raise InputError(
                f"{name!r} has no {path.name}, and only safetensors weights are read: "
                "give a revision that has them, as NAME@REVISION, or a folder written by `save_pretrained`."
            )
        if commit and not _is_whole(path):
            hf_hub_download(source, path.name, revision=commit, force_download=True)
        if not _is_whole(path):
            raise InputError(f"{path} is damaged: delete it and get it again.")
    return folder


def _is_whole(weights: Path) -> bool:
    try:
        with safe_open(weights, "numpy"):
            return True
    except SafetensorError:
        return False


def revision(name: str, *, offline: bool = False) -> str:
    """A hub model's commit, or a digest of the files of a local checkpoint."""
    source, commit = locate(name, offline=offline)
    if commit:
        return commit
    files = sorted(path for path in Path(source).iterdir() if path.is_file() and path.name[0] != ".")
    parts = [(path.name, digest(path)) for path in files]
    if base := adapter_base(source):
        parts.append(("base", revision(base, offline=offline)))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def adapter_base(folder: str) -> str | None:
    """The model that a LoRA folder adapts; None for any other checkpoint."""
    if not Path(folder, ADAPTER).is_file():
        return None
    adapter = json.loads(Path(folder, ADAPTER).read_bytes())
    if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
        raise InputError(
            f"{folder!r} is not a LoRA adapter that names its base model: merge it and save the result."
        )
    base, wanted = adapter["base_model_name_or_path"], adapter.get("revision")
    return f"{base}@{wanted}" if wanted and not Path(base).is_dir() else base
