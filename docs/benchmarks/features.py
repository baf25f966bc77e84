"""The overhead of each feature, at a typical input size and at ten times that size.

The models are random and tiny, so the time is spent outside the decoder.
"""

import gzip
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pplmeter

from .inputs import SMOLLM2_INSTRUCT, make_chats, save_tiny_model, write_text_file
from .utils import PPLMETER_COMMAND, BenchmarkRow, profile_command, time_call

VOCAB_SIZE = 49_152  # SmolLM2's


class Workload(NamedTuple):
    label: str
    write_input: Callable[[Path, int], Path]  # takes a directory and a size
    typical_size: int
    read_options: dict[str, Any]
    compare_options: dict[str, Any]


def write_chat_file(directory: Path, chat_count: int) -> Path:
    records = (
        {"messages": messages, "topic": f"topic {index % 7}", "key": f"chat {index}"}
        for index, messages in enumerate(make_chats(chat_count))
    )
    path = directory / f"{chat_count}.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return path


CHAT_COLUMNS = {"column": "messages", "group_by": "topic", "id_column": "key"}
WORKLOADS = [
    Workload("chats by group", write_chat_file, 500, CHAT_COLUMNS, {}),
    Workload("max-tokens", write_text_file, 20, {}, {"max_tokens": 5000}),
    Workload("precision", write_text_file, 20, {}, {"precision": 0.01, "window": 128}),
]


def measure_comparison(
    reference: Path, candidate: Path, data_path: Path, workload: Workload
) -> BenchmarkRow:
    """Time `workload` as a command and as a Python call, with `out` and `html`."""
    with TemporaryDirectory() as directory:
        options = dict(workload.compare_options)
        options["html"] = Path(directory, "page.html")
        flags = [
            f"--{keyword.replace('_', '-')}={value}"
            for keyword, value in (workload.read_options | options).items()
        ]
        profile = profile_command(
            *(*PPLMETER_COMMAND, "compare", reference, candidate, "--data", data_path),
            *(*flags, "--out", Path(directory, "command"), "--json"),
        )
        python_seconds, _ = time_call(
            lambda: pplmeter.compare(
                reference,
                candidate,
                pplmeter.read(data_path, **workload.read_options),
                out=Path(directory, "python"),
                **options,
            )
        )
    return {
        "tokens": profile.output["tokens_scored"],
        "command_seconds": profile.seconds,
        "python_seconds": python_seconds,
        "megabytes": profile.peak_megabytes,
    }


def benchmark_features() -> Iterator[BenchmarkRow]:
    with TemporaryDirectory() as directory:
        reference, candidate = Path(directory, "model-16"), Path(directory, "model-24")
        save_tiny_model(reference, "llama", VOCAB_SIZE, 16, SMOLLM2_INSTRUCT)
        save_tiny_model(candidate, "llama", VOCAB_SIZE, 24, SMOLLM2_INSTRUCT)
        for workload in WORKLOADS:
            for size in workload.typical_size, 10 * workload.typical_size:
                data_path = workload.write_input(Path(directory), size)
                row = measure_comparison(reference, candidate, data_path, workload)
                yield {"work": workload.label, "size": size} | row
