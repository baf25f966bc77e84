"""Models on the Hub, served by a local mock."""

import shutil

import pytest
import transformers
from huggingface_hub import constants

import pplmeter
from helpers import tiny_models
from helpers.adapters import add_random_adapter, update_adapter_config
from helpers.checkpoints import TEXT, compute_expected_loss, load_model
from helpers.mock_hub import COMMIT, HubFailure
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter import PplmeterError


def test_cached_model_needs_one_request_and_none_offline(mock_hub, llama, monkeypatch):
    assert pplmeter.score("team/base", TEXT).revision == COMMIT
    mock_hub.requests.clear()
    assert pplmeter.score("team/base", TEXT).loss == compute_expected_loss(llama)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pplmeter.score("team/base", TEXT).loss == compute_expected_loss(llama)
    assert len(mock_hub.requests) == 1


def test_only_the_selected_gguf_files_are_downloaded(mock_hub, tmp_path):
    (subdirectory := mock_hub.root / "team/small/four").mkdir(parents=True)
    shutil.copy(CHECKPOINT_FIXTURES / "llama-Q8_0.gguf", subdirectory.parent)
    shutil.copy(CHECKPOINT_FIXTURES / "llama-Q4_K_M.gguf", subdirectory.parent)
    shutil.copy(CHECKPOINT_FIXTURES / "llama-Q4_0.gguf", subdirectory)
    names = ["team/small/four/llama-Q4_0.gguf@main", "team/small:q8_0"]
    rows = pplmeter.compare(
        "team/small/llama-Q8_0.gguf", names, TEXT, out=tmp_path / "out"
    )
    local = pplmeter.score(CHECKPOINT_FIXTURES / "llama-Q4_0.gguf", TEXT)
    assert [rows[0].loss, rows[1].ratio] == pytest.approx([local.loss, 1])
    assert rows[0].revision == f"{COMMIT}/four/llama-Q4_0.gguf"
    assert rows[1].model == "team/small:q8_0 (llama-Q8_0.gguf)"
    assert not any("Q4_K_M" in request for request in mock_hub.requests)
    for name, message in [
        ("team/small", "several GGUF files"),
        ("team/small/other.gguf", "no file other.gguf in team/small"),
        ("team/gone", "cannot open the directory or Hub id team/gone"),
    ]:
        with pytest.raises(PplmeterError, match=message):
            pplmeter.score(name, TEXT)


@pytest.mark.parametrize("base", ["team/base", "team/gone"])
def test_adapter_revision_includes_its_base(mock_hub, base):
    model = add_random_adapter(tiny_models.make_model())
    model.save_pretrained(mock_hub.root / "team/adapter")
    update_adapter_config(mock_hub.root / "team/adapter", base_model_name_or_path=base)
    (row,) = pplmeter.compare("team/base", "team/adapter", TEXT)
    assert row.loss == compute_expected_loss(model)
    assert row.revision == f"{COMMIT}+{COMMIT}"
    assert len(row.caveats) == (base == "team/gone")


@pytest.mark.parametrize("max_shard_size", ["1GB", "300kB"])
def test_weights_beside_an_adapter_are_its_base(
    mock_hub, max_shard_size, word_tokenizer
):
    directory = mock_hub.root / "team/tuned"
    base = tiny_models.make_model(seed=3)
    base.save_pretrained(directory, max_shard_size=max_shard_size)
    word_tokenizer.save_pretrained(directory)
    model = add_random_adapter(base)
    model.save_pretrained(directory)
    update_adapter_config(directory, base_model_name_or_path="team/base")
    assert pplmeter.score("team/tuned", TEXT).loss == compute_expected_loss(model)


def test_id_that_contains_gguf_may_hold_safetensors(mock_hub, llama, monkeypatch):
    directory = shutil.copytree(
        mock_hub.root / "team/base", mock_hub.root / "team/m-gguf"
    )
    shutil.copy(CHECKPOINT_FIXTURES / "llama-Q8_0.gguf", directory)
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert pplmeter.score("team/m-gguf", TEXT).loss == compute_expected_loss(llama)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("path_pattern", ["^/api/", "safetensors"])
def test_brief_outage_is_retried(mock_hub, llama, status, path_pattern):
    mock_hub.failure = HubFailure(status, path_pattern, count=2)
    assert pplmeter.score("team/base", TEXT).loss == compute_expected_loss(llama)
    assert mock_hub.failure.count == 0


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("path_pattern", ["", "/resolve/"])
def test_cache_is_used_during_an_outage(mock_hub, status, path_pattern):
    model = load_model("team/base")  # transformers fills the cache
    transformers.AutoTokenizer.from_pretrained("team/base")
    mock_hub.failure = HubFailure(status, path_pattern)
    result = pplmeter.score("team/base", TEXT)
    assert (result.loss, result.revision) == (compute_expected_loss(model), COMMIT)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "path_pattern", ["", "/config.json", "tokenizer_config", "model.safetensors"]
)
def test_outage_of_a_base_is_an_error_with_the_status(
    mock_hub, saved_adapter, model_directory, status, path_pattern
):
    adapter, _ = saved_adapter
    update_adapter_config(adapter, base_model_name_or_path="team/base")
    mock_hub.failure = HubFailure(status, path_pattern)
    message = f"team/base from the Hub .HTTP {status}"
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score("team/base", TEXT)
    with pytest.raises(PplmeterError, match=message):
        pplmeter.compare(model_directory, adapter, TEXT)


def test_gguf_type_is_selected_from_the_cache_during_an_outage(mock_hub):
    (directory := mock_hub.root / "team/small").mkdir()
    for filename in "llama-Q8_0.gguf", "llama-Q4_0.gguf":
        shutil.copy(CHECKPOINT_FIXTURES / filename, directory)
    expected = pplmeter.score("team/small:Q8_0", TEXT).loss
    mock_hub.failure = HubFailure(503)
    assert pplmeter.score("team/small:Q8_0", TEXT).loss == expected
    with pytest.raises(PplmeterError, match="HTTP 503"):
        pplmeter.score("team/small:Q4_0", TEXT)


def test_a_mirrors_bare_404_means_a_missing_file(mock_hub, llama):
    mock_hub.failure = HubFailure(404, "special_tokens_map|adapter_config")
    assert pplmeter.score("team/base", TEXT).loss == compute_expected_loss(llama)
    assert any("adapter_config" in path for path in mock_hub.requests)
