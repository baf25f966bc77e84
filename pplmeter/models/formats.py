"""One record for each checkpoint format: how it is detected, and its loader."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pplmeter.models.load_options import LoadOptions
from pplmeter.models.loaders import adapter, huggingface, quanto
from pplmeter.models.model_spec import ModelNotFoundError, is_gguf_filename
from pplmeter.models.packages import check_packages_installed
from pplmeter.models.repository import WEIGHT_FILENAMES, ModelRepository, has_weights
from pplmeter.models.transformers_checkpoint import TransformersCheckpoint
lazy from pplmeter.models.loaders.gguf import loader as gguf_loader


@dataclass(frozen=True)
class CheckpointFormat:
    packages: tuple[str, ...]  # distribution names
    matches: Callable[[ModelRepository, LoadOptions], bool]
    open_checkpoint: Callable[[ModelRepository, LoadOptions], TransformersCheckpoint]


def is_gguf_checkpoint(repository: ModelRepository, options: LoadOptions) -> bool:
    """Return whether `options` selects a GGUF, or `repository` has no other weights.

    Many repositories of GGUF files keep a copy of the original config.json.
    """
    if options.gguf:
        return True
    if repository.revision:  # listing the files would cost every model a request
        has_gguf_id = "gguf" in repository.path.lower()
        if not has_gguf_id and repository.find_file("config.json"):
            return False
    elif has_weights(repository):
        return False
    filenames = set(repository.list_files())
    if "config.json" in filenames and filenames.intersection(WEIGHT_FILENAMES):
        return False
    return any(map(is_gguf_filename, filenames))


def open_repository(
    repository: ModelRepository, options: LoadOptions
) -> TransformersCheckpoint:
    """Open `repository` with the loader of the first format that matches it."""
    checkpoint_format = next(
        entry
        for entry in CHECKPOINT_FORMATS.values()
        if entry.matches(repository, options)
    )
    check_packages_installed(options.name, *checkpoint_format.packages)
    try:
        return checkpoint_format.open_checkpoint(repository, options)
    except ModelNotFoundError:
        if repository.outages:  # only the cache was searched
            raise repository.outages[0] from None
        raise


CHECKPOINT_FORMATS = {
    "peft": CheckpointFormat(
        ("peft",),
        adapter.is_adapter,
        partial(adapter.open_checkpoint, open_base=open_repository),
    ),
    "gguf": CheckpointFormat(
        ("gguf",),
        is_gguf_checkpoint,
        lambda *arguments: gguf_loader.open_checkpoint(*arguments),  # imports gguf
    ),
    "quanto": CheckpointFormat(
        ("optimum-quanto",), quanto.is_quanto_checkpoint, quanto.open_checkpoint
    ),
    "huggingface": CheckpointFormat((), lambda *_: True, huggingface.open_checkpoint),
}
