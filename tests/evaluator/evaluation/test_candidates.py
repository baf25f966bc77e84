"""One output directory collects candidates, and a failing one affects no other."""

import gc
import json
import os
import shutil
import signal
import time
import weakref
from collections import namedtuple

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from pplmeter import Failure, PplmeterError
from pplmeter.evaluation import runner, workspace

TEXT = tiny_models.make_text(tiny_models.make_token_ids(640))
WINDOWS = {"window": 32, "stride": 32}  # twenty of them


@pytest.fixture
def text_path(tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT)
    return path


def get_numbers(rows):
    return [(row.loss, row.ratio, row.ratio_interval, row.kl) for row in rows]


def test_only_what_is_new_is_measured(
    model_directory, candidate_directories, batch_counter, tmp_path
):
    def evaluate(*names):
        before = batch_counter.windows
        rows = pplmeter.compare(model_directory, names, TEXT, **WINDOWS, out=tmp_path)
        return rows, batch_counter.windows - before

    a, b, c = candidate_directories
    expected = pplmeter.compare(model_directory, candidate_directories, TEXT, **WINDOWS)
    assert evaluate(a)[1] == 40
    assert evaluate(b, a)[1] == 20
    shutil.rmtree(tmp_path / "states")
    assert evaluate(a, b)[1] == 0
    assert evaluate(c)[1] == 40
    assert get_numbers(evaluate(a, b, c)[0]) == get_numbers(expected)
    stored = pplmeter.load(tmp_path)
    assert stored == evaluate(a, b, c)[0]
    assert stored[2].passages == expected[2].passages != []
    np.testing.assert_array_equal(stored[2].tokens["kl"], expected[2].tokens["kl"])


def test_states_take_the_size_that_the_manual_gives(
    model_directory, candidate_directories, tmp_path
):
    (row,) = pplmeter.compare(
        model_directory, candidate_directories[0], TEXT, **WINDOWS, out=tmp_path
    )
    size = sum(path.stat().st_size for path in tmp_path.glob("states/*"))
    assert size == pytest.approx(row.tokens_scored * 32 * 4, rel=0.02)


def test_a_model_is_known_by_its_content(
    model_directory, batch_counter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_directory, "A")
    first = pplmeter.score("A", TEXT, out="out")
    count = batch_counter.count
    assert pplmeter.score("./A", TEXT, out="out", batch_size=2).loss == first.loss
    os.rename("A", "B")
    assert pplmeter.score("B", TEXT, out="out").loss == first.loss
    assert (batch_counter.count, [row.model for row in pplmeter.load("out")]) == (
        count,
        ["B"],
    )


def test_two_models_of_one_name_both_stay(llama, word_tokenizer, tmp_path):
    for amount in 0.01, 0.05:
        pplmeter.compare(
            llama,
            tiny_models.add_noise(llama, amount),
            TEXT,
            word_tokenizer,
            out=tmp_path,
        )
    less, more = pplmeter.load(tmp_path)
    assert less.model == more.model and less.kl < more.kl


def test_a_sample_does_not_replace_a_full_run(model_directory, batch_counter, tmp_path):
    full = pplmeter.score(model_directory, TEXT, **WINDOWS, out=tmp_path)
    sample = pplmeter.score(model_directory, TEXT, **WINDOWS, sample=3, out=tmp_path)
    assert (sample.windows, batch_counter.windows) == (3, 20)
    assert pplmeter.load(tmp_path) == [full]


def test_the_window_of_a_directory_stays(llama, word_tokenizer, tmp_path):
    short, shorter = (
        tiny_models.make_model(max_position_embeddings=n) for n in (64, 32)
    )
    for candidate in short, llama:
        assert (
            pplmeter.compare(llama, candidate, TEXT, word_tokenizer, out=tmp_path)[
                0
            ].window
            == 64
        )
    with pytest.raises(PplmeterError, match="exceeds the model's limit, 32"):
        pplmeter.compare(llama, shorter, TEXT, word_tokenizer, out=tmp_path)


def test_failures_get_rows_and_the_others_go_on(
    run_cli, model_directory, candidate_directories, text_path, tmp_path
):
    broken = shutil.copytree(candidate_directories[1], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    names = [
        candidate_directories[0],
        broken,
        tmp_path / "absent",
        candidate_directories[2],
    ]
    command = (
        "compare",
        model_directory,
        *names,
        "--data",
        text_path,
        "--out",
        tmp_path / "out",
    )
    status, stdout, stderr = run_cli(*command, "--json", "--max-ratio", 0.5)
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert status == 2 and [row["model"] for row in rows] == list(map(str, names))
    assert ["error" in row for row in rows] == [False, True, True, False]
    assert sum(isinstance(row, Failure) for row in pplmeter.load(tmp_path / "out")) == 2
    shutil.copytree(candidate_directories[1], broken, dirs_exist_ok=True)
    assert run_cli(*command)[0] == 2
    stored = pplmeter.load(tmp_path / "out")
    assert [isinstance(row, Failure) for row in stored] == [False, False, False, True]


def test_python_raises_at_the_end_with_every_row(llama, word_tokenizer):
    arguments = {"bad": lambda: 1 / 0, "good": tiny_models.add_noise(llama)}
    with pytest.raises(PplmeterError, match="creates bad failed: division") as caught:
        pplmeter.compare(llama, arguments, TEXT, word_tokenizer)
    assert [row.model for row in caught.value.rows] == ["bad", "good"]
    assert [row.model for row in caught.value.finished] == ["good"]


def test_a_reference_that_fails_is_no_candidates_fault(llama, word_tokenizer):
    broken = tiny_models.make_model()
    broken.model.embed_tokens.weight.data[tiny_models.make_token_ids(1)[0]] = np.inf
    with pytest.raises(PplmeterError, match="no finite loss") as caught:
        pplmeter.compare(broken, [llama, llama], TEXT, word_tokenizer)
    assert caught.value.rows == []


def test_functions_make_one_candidate_at_a_time(model_directory, llama, word_tokenizer):
    model_references = []

    def make_candidate():
        assert all(earlier() is None for earlier in model_references)
        model_references.append(
            weakref.ref(
                model := tiny_models.add_noise(
                    llama, 0.02 * (len(model_references) + 1)
                )
            )
        )
        return model

    gc.disable()
    try:
        arguments = dict.fromkeys("abc", make_candidate)
        rows = pplmeter.compare(
            model_directory, arguments, TEXT, word_tokenizer, 8, 8, precision=0.02
        )
    finally:
        gc.enable()
    assert [row.model for row in rows] == ["a", "b", "c"] and len(model_references) == 3
    assert rows[0].kl < rows[1].kl < rows[2].kl and rows[2].windows > 70


def test_too_little_disk_is_reported_before_the_run(
    llama, word_tokenizer, batch_counter, monkeypatch
):
    usage = namedtuple("usage", "free")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(10_000))
    with pytest.raises(PplmeterError, match="states need 0.1 MB"):
        pplmeter.compare(llama, llama, TEXT, word_tokenizer)
    assert batch_counter.count == 0


def test_each_text_gets_a_result_and_a_directory(
    run_cli, model_directory, text_path, tmp_path, batch_counter
):
    (other := tmp_path / "b.txt").write_text(
        tiny_models.make_text(tiny_models.make_token_ids(200, seed=1))
    )
    options = "--json", "--out", tmp_path / "out"
    stdout = run_cli(
        "score", model_directory, "--data", text_path, "--data", other, *options
    )[1]
    assert [json.loads(line)["tokens_scored"] for line in stdout.splitlines()] == [
        639,
        199,
    ]
    count = batch_counter.count
    assert (
        run_cli("score", model_directory, "--data", other, *options)[1]
        == stdout.splitlines(True)[1]
    )
    assert batch_counter.count == count
    report = run_cli("report", tmp_path / "out", "--format", "json")[1]
    assert sorted(report.splitlines()) == sorted(stdout.splitlines())


def test_an_upgrade_in_between_is_recorded(
    model_directory, batch_counter, tmp_path, monkeypatch
):
    def evaluate(version, **options):
        monkeypatch.setattr(runner, "get_package_versions", lambda: {"torch": version})
        return pplmeter.score(model_directory, TEXT, **WINDOWS, out=tmp_path, **options)

    assert evaluate("1", sample=5).versions == {"torch": "1"}
    assert evaluate("2", sample=5).versions == {"torch": "1"}
    assert evaluate("2").versions == evaluate("3").versions == {"torch": "1 + 2"}


def test_a_corrupt_run_json_says_what_to_do(
    run_cli, model_directory, text_path, tmp_path
):
    command = (
        "score",
        model_directory,
        "--data",
        text_path,
        "--json",
        "--out",
        tmp_path / "out",
    )
    line = run_cli(*command)[1]
    (tmp_path / "out" / "run.json").write_text('{"format": 2, "condi')
    status, _, stderr = run_cli(*command)
    assert status == 2 and "corrupt" in stderr and "new directory" in stderr
    assert run_cli("report", tmp_path / "out", "--format", "json")[1] == line


@pytest.mark.parametrize("name", ["page.html", "results.jsonl", "tokens-0.npz"])
def test_the_number_comes_before_a_failed_write(
    run_cli, model_directory, text_path, tmp_path, name
):
    (tmp_path / "out").mkdir()
    add_rows = workspace.add_rows

    def block_and_add_rows(path, rows):
        (path / f".{name}.partial").mkdir()
        add_rows(path, rows)

    options = "--out", tmp_path / "out", "--html", tmp_path / "out" / "page.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace, "add_rows", block_and_add_rows)
        status, stdout, stderr = run_cli(
            "score", model_directory, "--data", text_path, "--json", *options
        )
    assert status == 2 and "cannot write" in stderr and name in stderr
    assert json.loads(stdout)["loss"] == pplmeter.score(model_directory, TEXT).loss


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
)
def test_a_signal_prints_finished_rows_and_cleans_up(
    run_cli,
    model_directory,
    candidate_directories,
    text_path,
    tmp_path,
    monkeypatch,
    signal_number,
):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    run_batch = runner.Runner.run_batch

    def interrupt_batch(self, *arguments):
        if self.job.checkpoint.name == candidate_directories[1]:
            assert list(temporary_directory.glob("*/states/*"))
            assert signal.getsignal(signal_number) != signal.SIG_DFL
            os.kill(os.getpid(), signal_number)
            time.sleep(5)
        return run_batch(self, *arguments)

    monkeypatch.setattr(runner.Runner, "run_batch", interrupt_batch)
    default_handler = (
        signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    )
    before = signal.signal(
        signal_number, default_handler
    )  # the tests may have been started with it ignored
    try:
        status, stdout, _ = run_cli(
            "compare",
            model_directory,
            *candidate_directories,
            "--data",
            text_path,
            "--json",
        )
        assert signal.getsignal(signal_number) == default_handler
    finally:
        signal.signal(signal_number, before)
    assert (status, json.loads(stdout)["model"]) == (
        128 + signal_number,
        candidate_directories[0],
    )
    assert not list(temporary_directory.glob("pplmeter-*"))
