"""A model on the Hugging Face Hub, as a folder whose files are downloaded when they are asked for."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from narrowcast._checkpoint.sources.folders import Folder
from narrowcast._errors import CheckpointError

MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_IN_CACHE = re.compile(r".*/models--(?P<model>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/(?P<subfolder>.+))?")


@dataclass
class Repository:
    """One commit of a model."""

    model_id: str
    revision: str | None
    """As the user gave it."""
    commit: str
    files: list[str]
    is_online: bool
    _fetched: set[str] = field(default_factory=set)

    def download(self, names: Iterable[str]) -> None:
        missing = sorted(set(names) - self._fetched)
        if not missing:
            return
        self._snapshot(self.commit, missing)
        if self.is_online and not self._fetched:
            # The cache learns a branch's commit only from a download by that name, and needs it to work offline.
            self._snapshot(self.revision, missing[:1])
        self._fetched.update(missing)

    def _snapshot(self, revision: str | None, names: list[str]) -> None:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        with _reported(f"{self.model_id} cannot be fetched from the Hugging Face Hub"):
            snapshot_download(
                self.model_id, revision=revision, allow_patterns=patterns, local_files_only=not self.is_online
            )


@dataclass(frozen=True)
class HubFolder(Folder):
    """`path` is in the cache, which may hold fewer files than the repository lists, or more than are wanted."""

    repository: Repository
    prefix: str = ""
    """Its path within the repository, with a final slash."""

    def __str__(self) -> str:
        return f"{self.repository.model_id}/{self.prefix}".rstrip("/")

    def top_files(self) -> set[str]:
        return {name for name in self.all_files() if "/" not in name}

    def subfolders(self) -> set[str]:
        return {name.partition("/")[0] for name in self.all_files() if "/" in name}

    def all_files(self) -> Iterator[str]:
        names = (name.removeprefix(self.prefix) for name in self.repository.files if name.startswith(self.prefix))
        return (name for name in names if not any(folder.startswith(".") for folder in name.split("/")[:-1]))

    def exists(self) -> bool:
        return any(self.all_files())

    def has(self, name: str) -> bool:
        return self.prefix + name in self.repository.files

    def inner(self, name: str) -> Self:
        return replace(self, path=self.path / name, prefix=f"{self.prefix}{name}/")

    def fetch(self, names: Iterable[str]) -> None:
        self.repository.download(self.prefix + name for name in names)


def open_repository(model_id: str, revision: str | None) -> HubFolder:
    """Lists the model's files, and downloads none. If the Hub does not answer, the cache stands in for it."""
    try:
        with _reported(f"{model_id} is no file or folder here, and cannot be fetched from the Hugging Face Hub"):
            return _open_online(model_id, revision)
    except CheckpointError:
        # If the cache fails too, the Hub's answer is the one that tells the user why.
        with suppress(Exception):
            return _open_cached(model_id, revision)
        raise


def _open_online(model_id: str, revision: str | None) -> HubFolder:
    from huggingface_hub import constants, list_repo_files, model_info

    commit = str(model_info(model_id, revision=revision).sha)
    repository = Repository(model_id, revision, commit, list_repo_files(model_id, revision=commit), is_online=True)
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return HubFolder(cache / f"models--{model_id.replace('/', '--')}" / "snapshots" / commit, repository)


def _open_cached(model_id: str, revision: str | None) -> HubFolder:
    import huggingface_hub

    path = Path(
        huggingface_hub.snapshot_download(model_id, revision=revision, allow_patterns=[], local_files_only=True)
    )
    try:
        # With the full list, a file that was never downloaded is an error, and not a silent gap in the output.
        files = [file.path for file in huggingface_hub.get_cached_repo_tree(model_id, revision=path.name)]
    except Exception:  # Older clients keep no list, and have neither this function nor its error.
        files = list(Folder(path).all_files())
    return HubFolder(path, Repository(model_id, revision, path.name, files, is_online=False))


def place_in_cache(folder: Path) -> tuple[str, str, str | None] | None:
    """The model id, commit and sub-folder of a folder in the Hub's cache."""
    match = _IN_CACHE.fullmatch(folder.as_posix())
    return (match["model"].replace("--", "/"), match["commit"], match["subfolder"]) if match else None


@contextmanager
def _reported(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client raises its HTTP library's errors, and that library has changed.
        raise CheckpointError(f"{problem}: {' '.join(str(error).split())}") from error
