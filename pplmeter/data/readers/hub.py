"""Datasets on the Hub or in a directory, of which only the needed files are read."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

lazy import datasets
lazy import huggingface_hub
lazy from datasets.packaged_modules.cache.cache import Cache
lazy from huggingface_hub import constants
lazy from huggingface_hub.errors import (
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from pplmeter.data.readers.arrow import BATCH_SIZE, read_batches
from pplmeter.data.readers.directories import is_table
from pplmeter.data.records import ColumnSelection, RawRecord
from pplmeter.errors import PplmeterError, format_option
from pplmeter.hashing import hash_buffers
lazy from pplmeter.hub import (
    HubUnavailableError,
    RetryingHfApi,
    call_with_retries,
    suppress_missing_file,
    wrap_hub_errors,
)

HUB_URL = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")
NON_READER_FIELDS = "name version description data_dir data_files features".split()


class DatasetLayout(TypedDict):
    """One configuration of a dataset. It is cached as JSON for offline use."""

    reader: str  # a builder of the datasets library, such as "parquet"
    files: dict[str, list[str]]  # paths or hf:// URLs, by split
    settings: dict[str, Any]  # the builder's arguments that the dataset card sets


def download_file(location: str) -> str:
    """Return the local path of `location`, which is a path or an hf:// URL."""
    if (match := HUB_URL.fullmatch(location)) is None:
        return location
    repo_id, revision, file_name = match.groups()
    with wrap_hub_errors(f"{repo_id}/{file_name}"):
        return str(
            huggingface_hub.hf_hub_download(
                repo_id, file_name, repo_type="dataset", revision=revision
            )
        )


def resolve_split(name: str, config: str | None, split: str) -> Any:
    """Return the locations of the files of `split`, or a Dataset if it needs parsing.

    `name` is a directory, or a Hub id with an optional @revision. load_dataset() would
    download and convert every split of `config`.
    """
    if os.path.isdir(name):
        layout = get_layout(datasets.load_dataset_builder(name, config))
        return resolve_layout_split(name, layout, split)
    cache_key = hash_buffers([json.dumps([name, config]).encode()])
    layout_path = Path(constants.HF_ASSETS_CACHE, "pplmeter", cache_key)
    try:
        layout = fetch_layout(name, config)
    except (HubUnavailableError, OfflineModeIsEnabled) as error:
        try:
            layout = json.loads(layout_path.read_bytes())
        except OSError, ValueError:
            return load_prepared_split(name, config, split, error)
    else:
        with suppress(OSError):  # a read-only cache only prevents offline use
            layout_path.parent.mkdir(parents=True, exist_ok=True)
            layout_path.write_text(json.dumps(layout, default=str))
    return resolve_layout_split(name, layout, split)


def fetch_layout(name: str, config: str | None) -> DatasetLayout:
    """Return the layout of `config` of the Hub dataset `name`, pinned to a commit."""
    repo_id, _, revision = name.partition("@")
    api = RetryingHfApi()
    try:
        info = api.repo_info(repo_id, repo_type="dataset", revision=revision or None)
    except RevisionNotFoundError:
        raise PplmeterError(f"{repo_id} has no revision {revision!r}") from None
    except RepositoryNotFoundError:
        raise PplmeterError(
            f"{name} is neither a local path nor an accessible dataset on the Hub"
        ) from None
    # After any error, datasets substitutes whichever configuration is in its cache.
    with TemporaryDirectory() as empty_cache, wrap_hub_errors(name):
        load_builder = partial(
            datasets.load_dataset_builder,
            repo_id,
            config,
            revision=info.sha,
            cache_dir=empty_cache,
        )
        try:
            return get_layout(call_with_retries(load_builder))
        except FileNotFoundError:
            # datasets reports a failed request as a missing file. Repeating the
            # requests raises their status, or shows that the outage has ended.
            kwargs = {"repo_type": "dataset", "revision": info.sha}
            next(iter(api.list_repo_tree(repo_id, **kwargs)), None)
            with suppress_missing_file():
                api.hf_hub_download(repo_id, "README.md", **kwargs)
            return get_layout(load_builder())


def load_prepared_split(
    name: str, config: str | None, split: str, hub_error: Exception
) -> Any:
    """Return `split` of `config` of `name` from the cache of load_dataset().

    `hub_error` is the reason for not using the Hub. That cache records neither revision
    names nor which configuration is the default, unless it is named "default".
    """
    if "@" not in name:
        with suppress(ValueError):  # the configuration is not cached
            builder = Cache(
                repo_id=name,
                dataset_name=name.rpartition("/")[2],
                config_name=config or "default",
                version="auto",
                hash="auto",
            )
            parse_split_expression(name, split, list(builder.info.splits))
            return builder.as_dataset(split)
    subject = f"config {config!r}" if config else "default config"
    is_outage = isinstance(hub_error, HubUnavailableError)
    reason = hub_error if is_outage else "HF_HUB_OFFLINE is set"
    raise PplmeterError(
        f"the split {split!r} of the {subject} of {name} is not cached; {reason}"
    ) from hub_error


def get_layout(builder: Any) -> DatasetLayout:
    config, defaults = builder.config, vars(type(builder.config)())
    settings = {
        key: value
        for key, value in vars(config).items()
        if key not in NON_READER_FIELDS and value != defaults.get(key)
    }
    files = {str(split): list(paths) for split, paths in config.data_files.items()}
    return {"reader": builder.name, "files": files, "settings": settings}


def resolve_layout_split(name: str, layout: DatasetLayout, split: str) -> Any:
    files, settings = layout["files"], layout["settings"]
    split_names = parse_split_expression(name, split, list(files))
    if not settings and split in files and all(map(is_table, files[split])):
        return files[split]
    if layout["reader"] == "csv":  # or pandas reads NA as missing, and 007 as 7
        settings |= {"na_filter": False, "converters": dict.fromkeys(range(256), str)}
    paths = {
        split_name: [glob.escape(download_file(url)) for url in files[split_name]]
        for split_name in split_names
    }
    return datasets.load_dataset(
        layout["reader"], data_files=paths, split=split, **settings
    )


def parse_split_expression(name: str, split: str, splits: list[str]) -> list[str]:
    """Return the names in a `split` such as test[:10%]+train, all among `splits`."""
    split_names = [re.split(r"[^\w.-]", part.strip())[0] for part in split.split("+")]
    if splits and not set(split_names) <= set(splits):
        raise make_split_error(name, split, splits)
    return split_names


def make_split_error(name: str, split: str, splits: list[str]) -> PplmeterError:
    return PplmeterError(
        f"{name} has no split {split}; set {format_option('split')} to one of {splits}"
    )


def load_saved_split(directory: str, split: str | None) -> Any:
    """Return `split` of the dataset that save_to_disk wrote to `directory`."""
    saved = datasets.load_from_disk(directory)
    if isinstance(saved, datasets.Dataset):
        if split and split != str(saved.split):
            raise PplmeterError(
                f"{directory} has one split; remove {format_option('split', split)}"
            )
        return saved
    if (split := split or "test") not in saved:
        raise make_split_error(directory, split, list(saved))
    return saved[split]


def iter_dataset_records(
    dataset: Any, columns: ColumnSelection, name: str
) -> Iterator[RawRecord]:
    """Yield the `columns` of `dataset`, with a ClassLabel group as its name."""
    column_names = columns.resolve_names(dataset.column_names, name)
    table = dataset.select_columns(list({*column_names.values()})).with_format("arrow")
    group_feature = dataset.features.get(column_names.get("group_by"))
    class_names = getattr(group_feature, "names", None)
    for record in read_batches(table.iter(BATCH_SIZE), columns, name):
        if class_names and record.cells["group_by"] not in (None, -1):
            record.cells["group_by"] = class_names[record.cells["group_by"]]
        yield record
