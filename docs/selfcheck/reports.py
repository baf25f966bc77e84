"""Check loss_report.json and loss_report.md against the learner's dataset()."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from pathlib import Path

from . import decimal_reference as reference
from .cases import is_close
from .findings import CheckError
from .lab_dataset import LabDataset

# Heading -> the keys of the values required under it. `a|b` accepts either value.
REQUIRED_SECTIONS = {
    "무엇을 쟀나": "vocab_size seq_len pad_count uniform_perplexity probe_gap",
    "한 칸 어긋나면": "shifted_loss unshifted_loss shifted_perplexity "
    "unshifted_perplexity",
    "패딩을 빼면": "kept dropped masked_loss|masked_perplexity "
    "shifted_loss|shifted_perplexity",
    "비트로 재면": "bits_per_token masked_perplexity",
}


def compute_report_values(dataset: LabDataset) -> dict[str, float]:
    """Return the 17 expected values of the JSON report for `dataset`."""
    rows, targets = reference.shift_pairs(dataset.rows, dataset.ids)
    kept_count = len(reference.kept_positions(targets, dataset.pad_id))
    losses = {
        "unshifted": reference.cross_entropy(dataset.rows, dataset.ids),
        "shifted": reference.cross_entropy(rows, targets),
        "masked": reference.masked_cross_entropy(rows, targets, dataset.pad_id),
    }
    return {
        "vocab_size": dataset.vocab_size,
        "pad_id": dataset.pad_id,
        "seq_len": len(dataset.ids),
        "pad_count": dataset.ids.count(dataset.pad_id),
        "kept": kept_count,
        "dropped": len(targets) - kept_count,
        **{f"{prefix}_loss": loss for prefix, loss in losses.items()},
        **{
            f"{prefix}_perplexity": math.exp(loss) if loss < 709.78 else math.inf
            for prefix, loss in losses.items()
        },
        "bits_per_token": reference.bits_per_token(losses["masked"]),
        "uniform_perplexity": float(dataset.vocab_size),
        "probe_gap": 800,
        "naive_is_inf": True,
        "stable_logprob": -800.0,
    }


def owns_reports(path: Path) -> bool:
    """Return whether the reports next to `path` are its own, not another loss.py's."""
    return path.name == "loss.py" or not (path.parent / "loss.py").exists()


def read_report(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CheckError("file.unreadable", path=path, error=error.strerror) from None
    except UnicodeError:
        raise CheckError("file.invalid_encoding", path=path) from None


def check_json_report(path: Path, expected: dict[str, float]) -> None:
    """Raise CheckError unless `path` has exactly the `expected` keys and values."""
    try:
        actual = json.loads(read_report(path))
    except ValueError as error:
        raise CheckError("report.invalid_json", error=error) from None
    keys = set(actual) if isinstance(actual, dict) else set()
    if keys != set(expected):
        raise CheckError(
            "report.keys_mismatch",
            missing_keys=sorted(set(expected) - keys),
            unexpected_keys=sorted(keys - set(expected)),
        )
    for key, value in expected.items():
        if not is_close(
            actual[key], value if value is True else float(value), rel_tol=1e-6
        ):
            raise CheckError(
                "report.value_mismatch", key=key, expected=value, actual=actual[key]
            )


def _contains_value(text: str, value: float) -> bool:
    """Return whether `text` contains `value`; a float needs four decimals or more."""
    without_separators = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    numbers = re.findall(r"\d+(?:\.\d+)?", f"{without_separators} {text}")
    if isinstance(value, int):
        return value in map(float, numbers)
    return any(
        is_close(float(number), value, abs_tol=1e-4)
        for number in numbers
        if len(number.partition(".")[2]) >= 4
    )


def check_markdown_report(path: Path, expected: dict[str, float]) -> None:
    """Require prose and the `expected` values in each section of `path`."""
    _, *segments = re.split(r"(?m)^ {0,3}##[ \t]+(.*?)[ \t]*$", read_report(path))
    headings, bodies = segments[::2], segments[1::2]
    if headings != list(REQUIRED_SECTIONS):
        raise CheckError(
            "report.headings_mismatch",
            expected=list(REQUIRED_SECTIONS),
            actual=headings,
        )
    for section_number, (heading, body) in enumerate(zip(headings, bodies), start=1):
        location = {"section_number": section_number, "heading": heading}
        if not re.search(r"(?m)^(?!\s*[|#]).*[가-힣]", body):
            raise CheckError("report.missing_prose", **location)
        for alternatives in REQUIRED_SECTIONS[heading].split():
            keys = alternatives.split("|")
            if not any(_contains_value(body, expected[key]) for key in keys):
                raise CheckError(
                    "report.missing_value",
                    key=keys[0],
                    expected=expected[keys[0]],
                    **location,
                )


REPORT_CHECKS = {
    "loss_report.json": check_json_report,
    "loss_report.md": check_markdown_report,
}
