"""A checkpoint's files, local or on the Hub, pinned so that a result can cite them.

A name does not identify weights: Hub repositories are updated, and directories are
overwritten. So a repository is pinned to a commit, and a directory to its hash.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    hf_hub_download,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.file_download import repo_folder_name

from pplmeter.errors import format_error, wrap_errors
from pplmeter.hub import (
    HubUnavailableError,
    RetryingHfApi,
    suppress_missing_file,
    wrap_hub_errors,
)
from pplmeter.models.file_fingerprint import FileFingerprint
from pplmeter.models.model_spec import ModelNotFoundError, ModelSpec

MAX_DOWNLOAD_THREADS = 8
ADAPTER_CONFIG_NAME = "adapter_config.json"
# Stored revisions depend on these patterns, and on their order.
HASHED_PATTERNS = "config.json", "*.safetensors", "pytorch_model*.bin", "*.py"
WEIGHT_FILENAMES = (  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class ModelRepository:
    """A directory, or a Hub repository at the commit `revision`."""

    path: str
    revision: str | None = None
    # After the Hub has failed once, only the cache is read.
    outages: list[HubUnavailableError] = field(default_factory=list, compare=False)

    @property
    def is_cache_only(self) -> bool:
        return bool(self.outages) or is_offline_mode()

    @property
    def directory(self) -> Path:
        """The directory itself, or the repository's snapshot in the Hub cache."""
        if self.revision is None:
            return Path(self.path)
        name = repo_folder_name(repo_id=self.path, repo_type="model")
        return Path(constants.HF_HUB_CACHE, name, "snapshots", self.revision)

    @property
    def from_pretrained_kwargs(self) -> dict[str, Any]:
        return {
            "pretrained_model_name_or_path": self.path,
            "revision": self.revision,
            "local_files_only": self.is_cache_only,
        }

    @contextmanager
    def request_context(self) -> Iterator[None]:
        """Record an outage inside the context, or raise the one already recorded."""
        if self.outages:
            raise self.outages[0]
        try:
            with wrap_hub_errors(self.path):
                yield
        except HubUnavailableError as error:
            self.outages.append(error)
            raise

    def find_file(self, filename: str) -> Path | None:
        """Return `filename`, downloaded if necessary, or None if it does not exist.

        During an outage, a file counts as absent only if the model is fully cached.
        """
        try:
            return self.get_file(filename)
        except ModelNotFoundError:
            return None
        except HubUnavailableError:
            if not self.is_fully_cached():
                raise
            return None

    def get_file(self, filename: str) -> Path:
        """Return `filename`, downloaded if necessary, or raise ModelNotFoundError."""
        if (path := self.directory / filename).is_file():
            return path
        location = self.path
        if self.revision and is_offline_mode():
            location = f"the cached copy of {self.path}, and the Hub is set offline"
        elif self.revision and not self.is_known_missing(filename):
            with self.request_context(), suppress_missing_file():
                return Path(
                    hf_hub_download(self.path, filename, revision=self.revision)
                )
        raise ModelNotFoundError(f"there is no file {filename} in {location}")

    def is_known_missing(self, filename: str) -> bool:
        """Return whether the cache records that this commit lacks `filename`."""
        entry = try_to_load_from_cache(self.path, filename, revision=self.revision)
        return entry is not None and not isinstance(entry, str)

    def is_fully_cached(self) -> bool:
        """Return whether the cache has a config, and all the weights that it names."""
        snapshot = ModelRepository(str(self.directory))
        return has_weights(snapshot) and all(
            path.is_file() for path in list_weight_files(snapshot)
        )

    def list_files(self) -> list[str]:
        """List the repository's files, or those in the cache if the Hub is down."""
        if self.revision is None:
            return sorted(os.listdir(self.path))
        if not is_offline_mode():
            with suppress(HubUnavailableError), self.request_context():
                files = HfApi().list_repo_files(self.path, revision=self.revision)
                return sorted(files)
        paths = [path for path in self.directory.rglob("*") if path.is_file()]
        if self.outages and not paths:
            raise self.outages[0]
        return sorted(path.relative_to(self.directory).as_posix() for path in paths)

    def pin_files(
        self, list_paths: Callable[[], Iterable[Path]]
    ) -> tuple[str, tuple[FileFingerprint, ...]]:
        """Return the revision of `list_paths()`, and a fingerprint of local files."""
        if self.revision:
            return self.revision, ()
        fingerprint = FileFingerprint(list_paths)
        return fingerprint.revision, (fingerprint,)


def resolve_repository(spec: ModelSpec) -> ModelRepository:
    """Resolve the revision in `spec` to a commit, from the cache if the Hub is down."""
    if spec.revision is None:
        return ModelRepository(spec.path)
    prefix = f"cannot open the directory or Hub id {spec.path}"
    resolve = partial(
        RetryingHfApi().resolve_revision, spec.path, revision=spec.revision
    )
    with wrap_errors(prefix):
        try:
            commit = resolve(local_files_only=is_offline_mode()).resolved
            return ModelRepository(spec.path, commit)
        except HubUnavailableError as outage:
            with suppress(RevisionResolutionError):
                commit = resolve(local_files_only=True).resolved
                return ModelRepository(spec.path, commit, [outage])
            raise
        except (
            HFValidationError,
            RepositoryNotFoundError,
            RevisionNotFoundError,
            RevisionResolutionError,  # offline, and not in the cache
        ) as error:
            raise ModelNotFoundError(f"{prefix}: {format_error(error)}") from error


def list_model_files(directory: Path, extra_files: Iterable[str] = ()) -> list[Path]:
    """List the config, weights and code in `directory`, and then `extra_files`."""
    matches = [*sorted(directory.glob(pattern)) for pattern in HASHED_PATTERNS]
    weight_paths = list_weight_files(ModelRepository(str(directory)))
    extra_paths = [directory / filename for filename in extra_files]
    return list(dict.fromkeys([*matches, *weight_paths, *extra_paths]))


def find_weights_entry(repository: ModelRepository) -> Path | None:
    """Return the weights file or shard index that transformers would read, if any."""
    if not (config_path := repository.find_file("config.json")):
        return None
    config = json.loads(config_path.read_bytes())
    filenames = filter(None, [config.get("transformers_weights"), *WEIGHT_FILENAMES])
    return next(filter(None, map(repository.find_file, filenames)), None)


def has_weights(repository: ModelRepository) -> bool:
    return find_weights_entry(repository) is not None


def list_weight_files(repository: ModelRepository) -> list[Path]:
    """List the weight files that transformers reads. Shards may not be downloaded."""
    if (path := find_weights_entry(repository)) is None:
        return []
    if path.suffix != ".json":
        return [path]
    shards = json.loads(path.read_bytes())["weight_map"].values()
    return [repository.directory / shard for shard in sorted(set(shards))]


def download_weights(repository: ModelRepository) -> list[Path]:
    """Return the weight files of `repository`, downloaded if necessary.

    transformers would report a failed download as a file that does not exist.
    """
    paths = list_weight_files(repository)
    names = [path.relative_to(repository.directory).as_posix() for path in paths]
    with ThreadPoolExecutor(MAX_DOWNLOAD_THREADS) as pool:
        return list(pool.map(repository.get_file, names))
