"""Migrate an output directory of format 1, which held one fixed set of models.

Model K's metrics are in work/K.safetensors if it finished, and otherwise in work/K/,
in a file for each batch, named by a hash of the batch. Neither lists its windows, so a
model's metrics are migrated only when a run supplies that model's tokens.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pplmeter.backends.base import RuntimeInfo
from pplmeter.data.windows import TextWindow, WindowPlan, merge_windows
from pplmeter.hashing import hash_json
from pplmeter.metrics.measurement import Measurement
from pplmeter.results import Comparison, Result, ResultRow
from pplmeter.storage.batch_files import (
    parse_model_info,
    parse_runtime_info,
    write_measurement,
)
from pplmeter.storage.cache import HiddenStateCache
from pplmeter.storage.manifest import Manifest, RunIdentity
lazy from pplmeter.backends.lm_head import to_byte_rows

UNRECORDED_RUNTIME = RuntimeInfo(
    versions={"lossbook": "0.1.0", "torch": "?", "transformers": "?"}
)


def add_fingerprints(manifest: Manifest, rows: list[ResultRow]) -> list[ResultRow]:
    """Add its model's fingerprint to each of `rows`, in the order of `manifest`."""
    models, stride_count = manifest.format_1_models, len(manifest.conditions.strides)
    results: list[ResultRow] = []
    for index, row in enumerate(rows):
        if isinstance(row, Result):
            model = models[index // stride_count + isinstance(row, Comparison)]
            results.append(replace(row, fingerprint=model.identity.fingerprint))
    return results


def migrate_metrics(
    manifest: Manifest,
    identity: RunIdentity,
    is_reference: bool,
    plans: list[WindowPlan],
    directory: Path,
    hidden_states: HiddenStateCache | None,
) -> None:
    """Move what format 1 stored of one model into the current caches.

    Args:
        manifest: Lists the models of format 1, if there are any.
        identity, is_reference: Which model to migrate.
        plans: Its windows at each stride.
        directory: The destination of its metrics, inside work/.
        hidden_states: The destination of any hidden states.
    """
    for index, model in enumerate(manifest.format_1_models):
        batch_directory = directory.with_name(str(index))
        merged_path = batch_directory.with_suffix(".safetensors")
        is_match = (index == 0) == is_reference and model.identity == identity
        if not (is_match and (merged_path.exists() or batch_directory.exists())):
            continue
        windows = merge_windows(
            *plan.get_windows(plan.sample_indices(model.sample_size, model.seed))
            for plan in plans
        )
        with suppress(OSError, SafetensorError):
            write_measurement(directory, read_merged_file(merged_path, windows))
        paths = {path.stem: path for path in batch_directory.glob("*.safetensors")}
        for name, batch in iter_batches(plans[0], windows, identity.model.device_type):
            if not paths:
                break
            if name in paths:
                with suppress(SafetensorError):
                    migrate_batch(paths.pop(name), batch, directory, hidden_states)
        merged_path.unlink(missing_ok=True)
        shutil.rmtree(batch_directory, ignore_errors=True)


def read_merged_file(path: Path, windows: list[TextWindow]) -> Measurement:
    """Read the metrics of a finished model from `path`, which covers `windows`."""
    with safe_open(path, "np") as file:
        facts = json.loads(file.metadata()["facts"])
        return Measurement(
            windows,
            {key: file.get_tensor(key) for key in file.keys()},
            facts["seconds"],
            parse_model_info(facts),
            parse_runtime_info(facts),
        )


def migrate_batch(
    path: Path,
    windows: list[TextWindow],
    directory: Path,
    hidden_states: HiddenStateCache | None,
) -> None:
    """Copy the batch of `windows` from `path` to `directory` and `hidden_states`."""
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}
    states, seconds = tensors.pop("states", None), float(tensors.pop("seconds"))
    if states is not None and hidden_states is not None:
        hidden_states.save_states(windows, to_byte_rows(states))
    metrics = {key: tensor.numpy() for key, tensor in tensors.items()}
    measurement = Measurement(windows, metrics, seconds, None, UNRECORDED_RUNTIME)
    write_measurement(directory, measurement)


def iter_batches(
    plan: WindowPlan, windows: list[TextWindow], device_type: str
) -> Iterator[tuple[str, list[TextWindow]]]:
    """Yield each batch of `windows`, with its file name, that format 1 may have made.

    Its batches depended on `device_type` and on a batch size that it did not record.
    """
    spans, lengths = {}, {}
    for window in windows:
        has_prefix = plan.options.protocol_config.repeats_prefix or window.start < 0
        prefix, start = plan.corpus.prefix if has_prefix else (), max(window.start, 0)
        spans[window] = window.document_index, start, window.stop, prefix, window.first
        lengths[window] = len(prefix) + window.stop - start
    longest_first = sorted(windows, key=lambda window: -lengths[window])
    token_budget = 1024 if device_type == "cpu" else 8192
    batch_sizes = [plan.options.batch_size, None, *range(1, 65), 128, 256]
    for batch_size in dict.fromkeys(batch_sizes):
        batches: list[list[TextWindow]] = []
        for window in longest_first:
            batch = batches[-1] if batches else []
            max_length = lengths[batch[0]] if batch else 1
            capacity = batch_size or token_budget // max_length
            if 0 < len(batch) < capacity and 4 * lengths[window] >= 3 * max_length:
                batch.append(window)
            else:
                batches.append([window])
        for batch in batches:
            yield hash_json([spans[window] for window in batch]), batch
