"""Hub datasets: the requested config and revision are read, even during an outage."""

import json

import datasets
import pytest

from pplmeter import PplmeterError, read
from pplmeter.data import limits
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options

WIKITEXT2 = "wikitext-2-raw-v1"


def make_files(revision):
    """Return a dataset with three configs, whose one row names config and revision."""
    configs = [
        {
            "config_name": name,
            "default": name == "en",
            "data_files": [{"split": "test", "path": f"{name}.jsonl"}],
        }
        for name in ("en", "ko", WIKITEXT2)
    ]
    files = {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"}
    for name in "en", "ko", WIKITEXT2:
        files[f"{name}.jsonl"] = json.dumps({"text": f"{name} {revision}"})
    return files


@pytest.fixture
def hub(dataset_hub, monkeypatch):
    monkeypatch.setattr("pplmeter.data.loading.WIKITEXT_DATASET", "team/set")
    dataset_hub.files = {name: make_files(name) for name in ("main", "refs/pr/1")}
    return dataset_hub


@pytest.fixture(params=[429, 503, "offline"])
def start_outage(request, hub, monkeypatch):
    """Return a function that makes the Hub fail, and returns the cause to report."""

    def start():
        if request.param == "offline":
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
            return "HF_HUB_OFFLINE"
        hub.get_error_status = lambda path: request.param
        return f"HTTP {request.param}"

    return start


def test_revision_selects_commit(hub):
    assert read("team/set").rows == ["en main"]
    assert read("team/set@refs/pr/1", config="ko").rows == ["ko refs/pr/1"]
    assert read(f"team/set@{'b' * 40}").rows == ["en refs/pr/1"]
    with pytest.raises(PplmeterError, match="no revision 'v9'"):
        read("team/set@v9")
    with pytest.raises(PplmeterError, match="neither a local path nor"):
        read("team/other")


def test_outage_uses_only_matching_cached_files(start_outage):
    assert read("team/set", config="ko").rows == ["ko main"]
    assert read("wikitext2").rows == [f"{WIKITEXT2} main"]
    cause = start_outage()
    assert read("team/set", config="ko").rows == ["ko main"]
    assert read("wikitext2").rows == [f"{WIKITEXT2} main"]
    for name, config in ("team/set", None), ("team/set@refs/pr/1", "ko"):
        with pytest.raises(PplmeterError, match=f"not cached.*{cause}"):
            read(name, config=config)


def test_outage_uses_only_matching_prepared_dataset(start_outage):
    datasets.load_dataset("team/set", "ko")
    cause = start_outage()
    assert read("team/set", config="ko").rows == ["ko main"]
    for name in "team/set", "wikitext2":
        with pytest.raises(PplmeterError, match=f"not cached.*{cause}"):
            read(name)


@pytest.mark.parametrize("status", [429, 502])
def test_brief_outage_is_retried(hub, status):
    hub.get_error_status = lambda path: status if hub.requests.count(path) < 3 else None
    assert read("team/set").rows == ["en main"]


@pytest.mark.parametrize("failing_path", ["README.md", "/tree/", "en.jsonl"])
def test_partial_outage_names_status(hub, failing_path):
    datasets.load_dataset("team/set", "ko", revision="refs/pr/1")
    hub.get_error_status = lambda path: 503 if failing_path in path else None
    with pytest.raises(PplmeterError, match="HTTP 503"):
        read("team/set")


def test_only_files_that_are_read_are_downloaded(
    dataset_hub, monkeypatch, word_tokenizer
):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 1000)
    dataset_hub.files["main"] = {
        f"{split}-{index}.jsonl": f'{{"text": "{"w5 " * 200}"}}\n' * 10
        for split in ("train", "test")
        for index in range(9)
    }
    for status in None, 503:
        dataset_hub.get_error_status = lambda path, status=status: status
        options = Options(max_tokens=100)
        tokenized = tokenize_corpus(read("team/set"), word_tokenizer, options)
        assert len(tokenized.documents[0].ids) == 100
        names = {path.rpartition("/")[2] for path in dataset_hub.requests}
        assert {name for name in names if name.endswith(".jsonl")} == {"test-0.jsonl"}
    dataset_hub.get_error_status = lambda path: None
    assert len(read("team/set").rows) == 90
