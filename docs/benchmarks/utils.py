"""Timers, subprocesses, and the rows of a record."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pplmeter

type BenchmarkRow = dict[str, Any]  # a JSON object; each benchmark has its own keys

GUIDE_COMMAND = sys.executable, Path(__file__).with_name("guide.py")
PPLMETER_COMMAND = sys.executable, "-m", "pplmeter"
DEFAULT_ROUNDS = 3
LOSS_TOLERANCE = 2e-5  # relative
# A process inherits its parent's peak RSS, so a small launcher starts the command.
PEAK_MEMORY_LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
# Timings, paths and details of a Result that a record omits.
OMITTED_RESULT_FIELDS = {
    *("data", "versions", "documents", "reference", "seconds", "fingerprint"),
    *("tokens_per_second", "shortcuts", "fallbacks", "groups", "gates"),
}


class Timing[T](NamedTuple):
    seconds: float
    value: T  # what the timed function returned


class CommandProfile(NamedTuple):
    output: Any  # parsed from one line of JSON
    seconds: float
    peak_megabytes: float


def time_call[T](function: Callable[[], T]) -> Timing[T]:
    start_time = time.perf_counter()
    value = function()
    return Timing(time.perf_counter() - start_time, value)


def time_interleaved[T](
    functions: Mapping[str, Callable[[], T]], rounds: int = DEFAULT_ROUNDS
) -> dict[str, Timing[T]]:
    """Call `functions` round-robin, so that drift in CPU speed affects all equally.

    Returns:
        For each name, the median seconds over `rounds` calls and the last value.
    """
    timings: dict[str, list[Timing[T]]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            timings[name].append(time_call(function))
    return {
        name: Timing(statistics.median(call.seconds for call in calls), calls[-1].value)
        for name, calls in timings.items()
    }


def measure_speedup(
    run_baseline: Callable[[], float],
    run_pplmeter: Callable[[], float],
    rounds: int = DEFAULT_ROUNDS,
    tolerance: float = LOSS_TOLERANCE,
) -> BenchmarkRow:
    """Time `run_baseline` and `run_pplmeter`, which both return the same loss."""
    functions = {"baseline": run_baseline, "pplmeter": run_pplmeter}
    timings = time_interleaved(functions, rounds)
    return make_speedup_row(timings["baseline"], timings["pplmeter"], rounds, tolerance)


def make_speedup_row(
    baseline: Timing[float],
    measured: Timing[float],
    rounds: int,
    tolerance: float = LOSS_TOLERANCE,
) -> BenchmarkRow:
    """Compare `measured` with `baseline`, whose losses must agree to `tolerance`."""
    difference = abs(measured.value / baseline.value - 1)
    assert difference <= tolerance, (
        f"the loss {measured.value} differs from the baseline's {baseline.value} "
        f"by more than tolerance={tolerance}"
    )
    return {
        "rounds": rounds,
        "other_seconds": baseline.seconds,
        "seconds": measured.seconds,
        "ratio": baseline.seconds / measured.seconds,
        "loss_difference": difference,
    }


def make_result_row(result: pplmeter.Result, **labels: object) -> BenchmarkRow:
    """Return `labels`, followed by the reproducible fields of `result`."""
    fields = json.loads(result.to_json())
    return labels | {
        name: value
        for name, value in fields.items()
        if name not in OMITTED_RESULT_FIELDS
    }


def run_command(
    *command: object, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `command` in `cwd` with no visible GPU, and require exit status 0."""
    process = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert process.returncode == 0, process.stderr
    return process


def run_pplmeter_json(*arguments: object) -> list[dict[str, Any]]:
    """Run the pplmeter command with `arguments` and --json, and return its rows."""
    stdout = run_command(*PPLMETER_COMMAND, *arguments, "--json").stdout
    return [json.loads(line) for line in stdout.splitlines()]


def profile_command(*command: object) -> CommandProfile:
    """Measure the time and peak RSS of `command`, which prints one line of JSON."""
    seconds, process = time_call(
        lambda: run_command(sys.executable, "-c", PEAK_MEMORY_LAUNCHER, *command)
    )
    line, max_rss = process.stdout.splitlines()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return CommandProfile(json.loads(line), seconds, int(max_rss) * unit_bytes / 1e6)
