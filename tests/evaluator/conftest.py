import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from helpers import tiny_models
from helpers.paths import PROJECT_ROOT
from pplmeter.backends.torch.optimizations import autotune


@pytest.fixture(scope="session")
def data_directory():
    """The directory that holds wiki.test.raw and the three udhr.*.txt."""
    if not os.environ.get("LOSSBOOK_DATA"):
        pytest.skip("LOSSBOOK_DATA does not name the directory of texts")
    return Path(os.environ["LOSSBOOK_DATA"])


@pytest.fixture(scope="session")
def wikitext_corpus(data_directory):
    import pplmeter

    return pplmeter.read(f"wikitext2:{data_directory / 'wiki.test.raw'}")


@pytest.fixture(scope="session")
def word_tokenizer():
    return tiny_models.make_tokenizer()


@pytest.fixture(scope="session")
def llama():
    return tiny_models.make_model()


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, llama, word_tokenizer):
    """The tiny Llama, saved."""
    path = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(path)
    word_tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command in this process. Return its status, stdout and stderr."""
    from pplmeter.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["pplmeter", *map(str, arguments)])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        capsys.readouterr()
        try:
            main()
        except SystemExit as exit_request:
            return exit_request.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run_command


@pytest.fixture
def spawn_python():
    """Start Python in the project's root, with pipes."""

    def start_process(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        # A background job ignores Ctrl-C, and its children would inherit that.
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command,
            cwd=PROJECT_ROOT,
            encoding="utf-8",
            preexec_fn=restore_sigint,
            **pipes,
        )

    return start_process


@pytest.fixture
def batch_counter(monkeypatch):
    """Count the batches and windows that run, and press Ctrl-C before `stop_at`."""
    from pplmeter.backends.base import Backend

    class BatchCounter:
        count, windows, stop_at = 0, 0, None

    def count_and_score(self, inputs, *arguments):
        if BatchCounter.count == BatchCounter.stop_at:
            BatchCounter.stop_at = None
            raise KeyboardInterrupt
        BatchCounter.count += 1
        BatchCounter.windows += len(inputs)
        return score_batch(self, inputs, *arguments)

    score_batch = Backend.score_batch
    monkeypatch.setattr(Backend, "score_batch", count_and_score)
    return BatchCounter


@pytest.fixture(scope="session")
def candidate_directories(tmp_path_factory, llama, word_tokenizer):
    """Directories of the tiny Llama with less and more noise in its weights."""
    paths = [tmp_path_factory.mktemp("noisy") for _ in range(3)]
    for path, amount in zip(paths, (0.002, 0.01, 0.05), strict=True):
        tiny_models.add_noise(llama, amount).save_pretrained(path)
        word_tokenizer.save_pretrained(path)
    return list(map(str, paths))


@pytest.fixture(scope="session")
def prose():
    """Real text that every checkout has: a chapter of the book."""
    return (PROJECT_ROOT / "docs" / "ko" / "02-loss.md").read_text(encoding="utf-8")


@pytest.fixture
def set_kernel_speedup(monkeypatch):
    """Set how many times faster than torch's own the other kernels measure."""

    def set_speedup(ratio):
        monkeypatch.setattr(autotune, "benchmark_gemm", lambda *_: ratio)
        monkeypatch.setattr(autotune, "benchmark_attention", lambda *_: ratio)

    return set_speedup


@pytest.fixture
def bigram_backend(monkeypatch):
    """Register the backend of helpers.bigram_backend, ahead of the real ones."""
    from helpers.bigram_backend import BigramBackend
    from pplmeter.backends import registry

    backends = {"bigram": BigramBackend} | registry.BACKENDS
    monkeypatch.setattr(registry, "BACKENDS", backends)
