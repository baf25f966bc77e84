"""The time to a verdict on several candidates, against full float32 guide loops."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from .gguf_writer import write_gguf_variants
from .guide import compute_guide_loss, iter_window_losses, load_model
from .inputs import DISTILGPT2, get_wikitext_spec, read_passage
from .utils import (
    PPLMETER_COMMAND,
    BenchmarkRow,
    run_command,
    run_pplmeter_json,
    time_call,
    time_interleaved,
)

WINDOW, STRIDE = 1024, 512  # pplmeter's defaults for the reference
PRECISION = 0.01
TIMED_WINDOW_COUNT = 8
CANDIDATE_FIELDS = "ratio", "ratio_interval", "kl", "windows", "verdict", "seconds"


def measure_window_seconds() -> float:
    """Return the guide loop's mean time for one window of the reference, in float32.

    All windows have the same cost, so a few of them predict the whole text's time.
    """
    model, tokenizer = load_model(DISTILGPT2)
    text = read_passage(tokenizer, WINDOW + STRIDE * TIMED_WINDOW_COUNT)
    compute_guide_loss(model, tokenizer, [text[:200]], WINDOW, STRIDE)  # warm-up
    token_ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
    windows = iter_window_losses(model, token_ids, WINDOW, STRIDE)
    seconds, losses = time_call(lambda: list(islice(windows, TIMED_WINDOW_COUNT)))
    return seconds / len(losses)


def measure_decision(
    label: str, candidates: list[str], output_directory: Path
) -> BenchmarkRow:
    """Time one `pplmeter compare` of `candidates` that writes to `output_directory`.

    The baseline is one full guide loop for the reference and one for each candidate,
    all at the reference's float32 speed, so that a slow dtype cannot inflate the ratio.
    """
    seconds, results = time_call(
        lambda: run_pplmeter_json(
            *("compare", DISTILGPT2, *candidates, "--data", get_wikitext_spec()),
            *("--precision", f"{PRECISION:.0%}", "--out", output_directory),
        )
    )
    assert (results[0]["window"], results[0]["stride"]) == (WINDOW, STRIDE)
    window_count = results[0]["windows_in_text"]
    model_count = 1 + len(candidates)
    window_seconds = measure_window_seconds()
    baseline_seconds = window_seconds * window_count * model_count
    return {
        "work": label,
        "model": DISTILGPT2,
        "precision": PRECISION,
        "windows_in_text": window_count,
        "timed_windows": TIMED_WINDOW_COUNT,
        "window_seconds": window_seconds,
        "models": model_count,
        "other_seconds": baseline_seconds,
        "seconds": seconds,
        "ratio": baseline_seconds / seconds,
        "candidates": [
            {"model": Path(result["model"]).name}
            | {name: result[name] for name in CANDIDATE_FIELDS}
            for result in results
        ],
    }


def benchmark_decisions() -> Iterator[BenchmarkRow]:
    """Compare five candidates, add a sixth, and then report the stored results."""
    with TemporaryDirectory() as directory:
        paths = write_gguf_variants(DISTILGPT2, directory, "Q8_0", "Q4_0", "Q4_K_M")
        candidates = [f"{DISTILGPT2}:{name}" for name in ("bfloat16", "int8", "nf4")]
        candidates += [paths["Q8_0"], paths["Q4_0"]]
        output_directory = Path(directory, "out")
        yield measure_decision("five", candidates, output_directory)
        yield measure_decision("sixth", [paths["Q4_K_M"]], output_directory)
        run_report = partial(run_command, *PPLMETER_COMMAND, "report", output_directory)
        write_page = partial(run_report, "--html", Path(directory, "page.html"))
        timings = time_interleaved({"report": run_report, "page": write_page}, 5)
        for label, (seconds, _) in timings.items():
            yield {"work": label, "rounds": 5, "seconds": seconds}
