"""--out keeps a run, resumes it, and refuses any other."""

import json
import signal
import time
from functools import partial

import filelock
import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from pplmeter import PplmeterError

TEXT = tiny_models.make_text(tiny_models.make_token_ids(400))


def test_directory_holds_the_result_and_the_losses(llama, word_tokenizer, tmp_path):
    results = pplmeter.score(llama, TEXT, word_tokenizer, 32, [16, 32], out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 2
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    assert lines == [result.to_json() for result in results]
    tokens = np.load(tmp_path / "tokens-1.npz", allow_pickle=False)
    assert set(tokens) == {"document", "position", "token", "context", "loss"}
    expected = tiny_models.compute_sliding_losses(
        llama, tiny_models.make_token_ids(400), 32, 32
    )
    assert tokens["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stop_at", [5, 13, 20, 30])
def test_a_comparison_resumes_without_repeating_a_batch(
    model_directory, tmp_path, batch_counter, stop_at
):
    def run(**options):
        candidates = [f"{model_directory}:bfloat16", f"{model_directory}:float16"]
        rows = pplmeter.compare(
            model_directory, candidates, TEXT, None, 32, 32, batch_size=1, **options
        )
        return [(row.ratio, row.ratio_interval, row.kl) for row in rows]

    expected = run()
    total, batch_counter.count, batch_counter.stop_at = batch_counter.count, 0, stop_at
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path)
    assert run(out=tmp_path) == run(out=tmp_path) == expected
    assert batch_counter.count == total
    assert len(list(tmp_path.glob("work/*/*"))) == 3


def test_a_corrupt_batch_is_run_again(model_directory, tmp_path, batch_counter):
    score = partial(pplmeter.score, model_directory, TEXT, window=32, batch_size=1)
    batch_counter.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        score(out=tmp_path)
    next(tmp_path.glob("work/reference/*.safetensors")).write_bytes(b"")
    result = score(out=tmp_path)
    assert batch_counter.count == result.windows + 1
    assert result.loss == score().loss


# Each process times the kernels for itself, and another winner moves the last digits.
CUSTOM_KERNELS_WIN = """import pplmeter.cli
from pplmeter.backends.torch.optimizations import autotune
autotune.measure_speedup = lambda *_: 2.0
pplmeter.cli.main()"""


@pytest.mark.parametrize(
    "signal_number, status", [(signal.SIGKILL, -9), (signal.SIGINT, 130)]
)
def test_the_command_resumes_with_the_same_kernels(
    model_directory,
    tmp_path,
    spawn_python,
    run_cli,
    batch_counter,
    set_kernel_speedup,
    signal_number,
    status,
):
    (text := tmp_path / "a.txt").write_text(
        tiny_models.make_text(tiny_models.make_token_ids(4000))
    )
    command = [
        "score",
        model_directory,
        "--data",
        text,
        "--window",
        8,
        "--batch-size",
        1,
        "--json",
    ]
    process = spawn_python(
        "-c", CUSTOM_KERNELS_WIN, *command, "--out", tmp_path / "out"
    )
    while (
        process.poll() is None and len(list(tmp_path.glob("out/work/reference/*"))) < 20
    ):
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    set_kernel_speedup(0.5)
    resumed = json.loads(run_cli(*command, "--out", tmp_path / "out")[1])
    assert batch_counter.count < resumed["windows"]
    set_kernel_speedup(2.0)
    uninterrupted = json.loads(run_cli(*command)[1])
    assert resumed["shortcuts"] == uninterrupted["shortcuts"]
    assert resumed["loss"] == uninterrupted["loss"]


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 8},
        {"text": TEXT + " w5"},
        {"protocol": "gptq"},
        {"model": tiny_models.make_model(seed=1)},
        {"model": tiny_models.make_model(rms_norm_eps=0.1)},
        {"tokenizer": tiny_models.make_tokenizer(swap=tiny_models.make_token_ids(2))},
    ],
)
def test_another_run_is_refused(llama, word_tokenizer, tmp_path, change):
    run = {"model": llama, "text": TEXT, "tokenizer": word_tokenizer, "out": tmp_path}
    pplmeter.score(**run)
    stored_rows = (tmp_path / "results.jsonl").read_bytes()
    with pytest.raises(PplmeterError, match="different run"):
        pplmeter.score(**run | change)
    assert (tmp_path / "results.jsonl").read_bytes() == stored_rows


def test_new_weights_in_the_same_directory_are_another_run(word_tokenizer, tmp_path):
    tiny_models.make_model().save_pretrained(tmp_path / "model")
    pplmeter.score(tmp_path / "model", TEXT, word_tokenizer, out=tmp_path / "out")
    tiny_models.make_model(seed=1).save_pretrained(tmp_path / "model")
    with pytest.raises(PplmeterError, match="other revision"):
        pplmeter.score(tmp_path / "model", TEXT, word_tokenizer, out=tmp_path / "out")


def test_directories_that_cannot_be_written(llama, word_tokenizer, tmp_path):
    def assert_refused(message):
        with pytest.raises(PplmeterError, match=message):
            pplmeter.score(llama, TEXT, word_tokenizer, out=tmp_path)

    (tmp_path / "results.jsonl").write_text("mine")
    assert_refused("other files")
    (tmp_path / "results.jsonl").unlink()
    with filelock.FileLock(tmp_path / ".lock"):
        assert_refused("another run is writing")
    (tmp_path / "run.json").write_text('{"format": 3}')
    assert_refused("format 3")
