"""Validate the constants and dataset(), whose values each learner chooses."""

from __future__ import annotations

from statistics import mean
from typing import Any, NamedTuple

from . import decimal_reference as reference
from .findings import CheckError
from .worker_client import WorkerClient

MIN_SHIFT_GAIN = 0.1  # nats by which the shift must lower the loss
PREREQUISITES = {"PAD_ID": "VOCAB", "SEQ": "PAD_ID", "dataset": "SEQ"}


class LabDataset(NamedTuple):
    vocab_size: int
    pad_id: int
    rows: reference.Rows  # (len(ids), vocab_size)
    ids: reference.Ids


def _is_valid_id(value: object, vocab_size: int) -> bool:
    return type(value) is int and 0 <= value < vocab_size


def _is_valid_sequence(ids: object, vocab_size: int, pad_id: int) -> bool:
    if not isinstance(ids, list) or not all(_is_valid_id(i, vocab_size) for i in ids):
        return False
    pad_count = ids.count(pad_id)
    return (
        len(ids) >= 16 and pad_count >= 3 and ids[-pad_count:] == [pad_id] * pad_count
    )


def check_constant(client: WorkerClient, name: str) -> None:
    """Raise CheckError if the constant `name` violates the contract."""
    value, vocab_size, pad_id = map(client.get_value, (name, "VOCAB", "PAD_ID"))
    if name == "VOCAB":
        is_valid = type(value) is int and value >= 12
    elif name == "PAD_ID":
        is_valid = _is_valid_id(value, vocab_size)
    elif name == "SEQ":
        is_valid = _is_valid_sequence(value, vocab_size, pad_id)
    else:
        is_valid = value == reference.NEG_INF
    if not is_valid:
        raise CheckError("mismatch", actual=value)


def _is_valid_row(row: Any, vocab_size: int) -> bool:
    return (
        isinstance(row, (list, tuple))
        and len(row) == vocab_size
        and all(type(logit) in (int, float) and abs(logit) < 1e300 for logit in row)
    )


def load_dataset(client: WorkerClient) -> LabDataset:
    """Call dataset() through `client`, and validate the shape of its result."""
    vocab_size, pad_id, expected_ids = map(client.get_value, ("VOCAB", "PAD_ID", "SEQ"))
    result = client.call_function("dataset")
    if not (isinstance(result, tuple) and len(result) == 2):
        raise CheckError("dataset.invalid_shape", actual=result)
    rows, ids = result
    if not isinstance(ids, (list, tuple)) or list(ids) != expected_ids:
        raise CheckError("dataset.ids_mismatch", expected=expected_ids, actual=ids)
    if not isinstance(rows, (list, tuple)) or len(rows) != len(expected_ids):
        raise CheckError("dataset.invalid_shape", actual=rows)
    for row in rows:
        if not _is_valid_row(row, vocab_size):
            raise CheckError("dataset.invalid_shape", actual=row)
    return LabDataset(vocab_size, pad_id, rows, ids)


def _check_margins(dataset: LabDataset) -> None:
    """Require each row's argmax to be the next id, by a wider margin for padding."""
    pad_margins: list[float] = []
    token_margins: list[float] = []
    rows, targets = reference.shift_pairs(dataset.rows, dataset.ids)
    for index, (row, target) in enumerate(zip(rows, targets)):
        margin = row[target] - max(x for i, x in enumerate(row) if i != target)
        if not margin > 0:
            raise CheckError(
                "dataset.argmax_mismatch", row_index=index, target=target, actual=row
            )
        (pad_margins if target == dataset.pad_id else token_margins).append(margin)
    if not token_margins or mean(pad_margins) <= mean(token_margins) + 1e-9:
        raise CheckError("dataset.padding_margin")


def _check_loss_ordering(dataset: LabDataset) -> None:
    """Require shifting to lower the loss (step 6), and masking to raise it (step 7)."""
    rows, targets = reference.shift_pairs(dataset.rows, dataset.ids)
    shifted = reference.cross_entropy(rows, targets)
    unshifted = reference.cross_entropy(dataset.rows, dataset.ids)
    if not shifted + MIN_SHIFT_GAIN < unshifted:
        raise CheckError(
            "dataset.shift_gain",
            min_gain=MIN_SHIFT_GAIN,
            shifted=shifted,
            unshifted=unshifted,
        )
    masked = reference.masked_cross_entropy(rows, targets, dataset.pad_id)
    if not masked > shifted:
        raise CheckError("dataset.masked_loss", masked=masked, shifted=shifted)


def check_dataset(client: WorkerClient) -> None:
    """Raise CheckError if dataset() violates the contract or returns aliased lists."""
    dataset = load_dataset(client)
    client.stop()  # A second import exposes random numbers drawn at module level.
    if any(load_dataset(client) != dataset for _ in range(2)):
        raise CheckError("dataset.nondeterministic")
    _check_margins(dataset)
    _check_loss_ordering(dataset)
    client.send_request("mutate_dataset")
    is_unchanged = client.call_function("dataset") == (dataset.rows, dataset.ids)
    if not is_unchanged or client.get_value("SEQ") != list(dataset.ids):
        client.stop()
        raise CheckError("warning.aliased_dataset")
