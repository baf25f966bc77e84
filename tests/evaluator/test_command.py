"""The command as a user runs it."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.paths import CHECKPOINT_FIXTURES, PROJECT_ROOT
from pplmeter.models.devices import choose_device
from pplmeter.options import Options

TEXT = tiny_models.make_text(tiny_models.make_token_ids(400))


@pytest.fixture
def text_path(tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT)
    return path


def test_table_and_json(run_cli, model_directory, text_path):
    result = pplmeter.score(model_directory, TEXT)
    status, stdout, stderr = run_cli("score", model_directory, "--data", text_path)
    assert status == 0 and "ppl" in stderr and "batch" not in stdout
    assert f"{result.perplexity:.4f}" in stdout and "128/64" in stdout
    stdout = run_cli(
        "score", model_directory, "--data", text_path, "--stride", "64,128", "--json"
    )[1]
    first, second = map(json.loads, stdout.splitlines())
    assert (first["perplexity"], second["stride"]) == (
        pytest.approx(result.perplexity),
        128,
    )
    assert all(hasattr(result, name) for name in first)
    assert {"torch", "transformers"} <= set(first["versions"])


def test_documents_are_listed_and_names_stay_text(run_cli, model_directory, tmp_path):
    (path := tmp_path / "\x1b[2J.csv").write_text("text\nw5 w6 w7\nw5\n")
    stdout = run_cli("score", model_directory, "--data", path, "--per-document")[1]
    assert ["1", "0", "skipped"] in [line.split() for line in stdout.splitlines()]
    assert "\x1b" not in stdout


@pytest.mark.parametrize("max_ratio, status", [(2, 0), (0.5, 1)])
def test_max_ratio_is_the_exit_status(
    run_cli, model_directory, text_path, max_ratio, status
):
    outcome = run_cli(
        "compare",
        model_directory,
        f"{model_directory}:bfloat16",
        "--data",
        text_path,
        "--max-ratio",
        max_ratio,
    )
    assert outcome[0] == status
    assert "reference" in outcome[1] and ":bfloat16" in outcome[1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("MODEL --stride 0", "--stride"),
        ("MODEL --stride a,b", "256,512"),
        ("MODEL --window 4096", "limit, 128"),
        ("MODEL --protocol best", "sliding"),
        ("MODEL --widnow 8", "--window"),
        ("MODEL --column a --column b", "--column is given more than once"),
        ("MODEL --precision some", "0.01 or 1%"),
        ("MODEL --device tpu", "device tpu"),
        ("MODEL --encoding klingon", "klingon"),
        ("MODEL --column body", "plain text"),
        ("MODEL --split train", "only to datasets"),
        ("MODEL --data absent.txt", "absent.txt"),
        ("MODEL --html absent/page.html", "absent is not a writable directory"),
        ("MODEL --out TEXT", "cannot use"),
        ("MODEL:int3", "int8, nf4"),
        ("./absent", "no directory"),
        ("TEXT", "none of them"),
    ],
)
def test_mistakes_come_before_the_weights(
    run_cli, model_directory, text_path, monkeypatch, arguments, message
):
    monkeypatch.setattr("pplmeter.evaluation.runner.Runner.load_model", pytest.fail)
    expanded = [
        argument.replace("MODEL", model_directory).replace("TEXT", str(text_path))
        for argument in arguments.split()
    ]
    status, stdout, stderr = run_cli("score", "--data", text_path, *expanded)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["score", "m", "--data", "absent.txt"]]
)
def test_help_and_early_mistakes_do_not_import_torch(spawn_python, arguments):
    imports = spawn_python(
        "-X", "importtime", "-m", "pplmeter", *arguments
    ).communicate()[1]
    assert "click" in imports
    assert "torch" not in imports and "numpy" not in imports
    assert "huggingface_hub" not in imports


def test_standard_input(spawn_python, model_directory):
    process = spawn_python(
        "-m", "pplmeter", "score", model_directory, "--data", "-", "--json"
    )
    line = json.loads(process.communicate("\ufeff" + TEXT)[0])
    assert line["loss"] == pytest.approx(
        pplmeter.score(model_directory, TEXT).loss, rel=1e-6
    )


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_processes_share_the_windows(
    spawn_python, model_directory, text_path, tmp_path, launcher
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-port {port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_port {port}",
    }[launcher].split()
    models = [model_directory, f"{model_directory}:bfloat16"]
    options = ["--data", text_path, "--window", 32, "--batch-size", 1, "--json"]
    if launcher == "torchrun":  # a failed gate must not cut the writing short
        options += ["--out", tmp_path / "out", "--html", tmp_path / "page.html"]
        options += ["--max-ratio", 0.5]
    process = spawn_python(
        "-m", *launch, "-m", "pplmeter", "compare", *models, *options
    )
    stdout, stderr = process.communicate()
    (single_process,) = pplmeter.compare(*models, TEXT, window=32)
    (line,) = map(json.loads, stdout.splitlines())
    assert f"{single_process.windows // 2}/{single_process.windows // 2}" in stderr
    assert [line["loss"], line["kl"]] == pytest.approx(
        [single_process.loss, single_process.kl], rel=1e-5
    )
    if launcher == "torchrun":
        assert process.returncode == 1 and "violates --max-ratio" in stderr
        assert (tmp_path / "out" / "results.jsonl").read_text() == stdout
        assert "</html>" in (tmp_path / "page.html").read_text()


def test_an_installed_copy_works_outside_the_checkout(
    model_directory, text_path, tmp_path
):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(
        PROJECT_ROOT, source, ignore=shutil.ignore_patterns(".*", "site", "build")
    )
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", target, source], check=True)
    assert {path.name for path in target.iterdir() if "-" not in path.name} == {
        "bin",
        "pplmeter",
    }
    (tmp_path / "loss.py").write_text("raise SystemExit('a training script of my own')")
    process = subprocess.run(
        [
            target / "bin" / "pplmeter",
            "score",
            model_directory,
            "--data",
            text_path,
            "--json",
        ]
        + ["--html", "page.html"],
        env={"PYTHONPATH": f"{tmp_path}:{target}"},
        cwd=tmp_path,
        capture_output=True,
    )
    line = json.loads(process.stdout)
    assert line["loss"] == pytest.approx(pplmeter.score(model_directory, TEXT).loss)
    assert "lossbook" in line["versions"]
    assert "Worst passages" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("processes, device", [("1", "cuda"), ("2", "cuda:1")])
def test_one_process_may_spread_over_gpus_and_several_take_one_each(
    monkeypatch, processes, device
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.zeros", lambda *_, **__: torch.ones(1))
    monkeypatch.setenv("WORLD_SIZE", processes)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device(Options(distributed=True)) == device


LIBRARY_CALL = """import os, sys, torch, transformers, pplmeter
transformers.LlamaForCausalLM
environment = dict(os.environ)
pplmeter.score(sys.argv[1], "w5 w6 w7", tokenizer=sys.argv[2])
print(set(environment.items()) ^ set(os.environ.items()))"""


def test_a_library_call_leaves_the_environment_alone(spawn_python, model_directory):
    checkpoint = CHECKPOINT_FIXTURES / "gptq"
    process = spawn_python("-c", LIBRARY_CALL, checkpoint, model_directory)
    stdout, stderr = process.communicate()
    assert stdout.endswith("set()\n"), stderr
