"""The loss of a GGUF file, against its source model and against llama.cpp."""

import shutil
from collections import defaultdict

import gguf
import numpy as np
import pytest
import transformers

import pplmeter
from benchmarks.gguf_writer import write_gguf
from helpers.gguf_models import (
    MODEL_VARIANTS,
    TEXT,
    compute_expected_loss,
    make_model_variant,
    require_program,
    rewrite_gguf,
    run_llama_perplexity,
    train_bpe_tokenizer,
)
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter import PplmeterError
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.loaders.gguf.support import (
    VERIFIED_ARCHITECTURES,
    get_tensor_role,
    list_hyperparameters,
)
from pplmeter.models.loading import open_model
from pplmeter.options import Options


def test_every_verified_key_and_tensor_is_in_a_test_variant(tmp_path):
    keys, roles = defaultdict(set), defaultdict(set)
    for index, variant in enumerate(MODEL_VARIANTS):
        model, path = make_model_variant(variant), tmp_path / f"{index}.gguf"
        file = GgufFile([write_gguf(model, train_bpe_tokenizer(), path)])
        keys[file.architecture].update(list_hyperparameters(file))
        roles[file.architecture].update(map(get_tensor_role, file.tensors_by_name))
    assert {name: (keys[name], roles[name]) for name in keys} == {
        name: (set(entry.keys.split()), set(entry.tensors.split()))
        for name, entry in VERIFIED_ARCHITECTURES.items()
    }


@pytest.mark.parametrize(
    "variant, changes, feature",
    [
        ("llama", {"architecture": "granite"}, "the architecture granite"),
        ("llama", {"keys": {"{arch}.expert_count": 8}}, "key llama.expert_count"),
        ("llama", {"keys": {"{arch}.rope.scaling.yarn_attn_factor": 2.0}}, "yarn_attn"),
        ("llama", {"keys": {"{arch}.rope.dimension_count": 8}}, "part of each head"),
        ("llama", {"keys": {"{arch}.feed_forward_length": [96, 96]}}, "each layer"),
        ("llama", {"keys": {"tokenizer.ggml.pre": None}}, "pre-tokenizer type default"),
        ("llama", {"keys": {"tokenizer.ggml.model": "t5"}}, "tokenizer type t5"),
        ("qwen3", {"tensors": {"output.bias": np.zeros(352, "f")}}, "output.bias"),
        ("gemma3", {"keys": {"{arch}.attention.sliding_window": None}}, "sliding"),
    ],
)
def test_unverified_file_needs_llama_server(
    variant, changes, feature, tmp_path, monkeypatch
):
    model = make_model_variant(variant)
    source = write_gguf(model, train_bpe_tokenizer(), tmp_path / "source.gguf")
    path = rewrite_gguf(source, tmp_path / "m.gguf", **changes)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("PPLMETER_LLAMA_SERVER", raising=False)
    with pytest.raises(PplmeterError, match=f"{feature}.*llama-server.*brew install"):
        pplmeter.score(path, TEXT)
    with pytest.raises(PplmeterError, match=f"{feature}.*add the suffix :llama.cpp"):
        open_model(path, None, Options())


@pytest.mark.parametrize(
    "recorded_type, label",
    [
        ("MOSTLY_Q5_0", "GGUF Q5_0 (Q5_0 49%, Q8_0 31%, Q6_K 21%)"),
        ("MOSTLY_Q3_K_M", "GGUF mixed (Q5_0 49%, Q8_0 31%, Q6_K 21%)"),
    ],
)
def test_label_gives_the_real_tensor_types(recorded_type, label, tmp_path):
    path = shutil.copy(CHECKPOINT_FIXTURES / "llama-Q4_K_M.gguf", tmp_path)
    field = gguf.GGUFReader(path, "r+").fields["general.file_type"]
    field.parts[-1][0] = gguf.LlamaFileType[recorded_type]
    assert pplmeter.score(path, TEXT).quantization == label


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_loss_matches_the_source_model(variant, tmp_path):
    model = make_model_variant(variant)
    path = write_gguf(model, train_bpe_tokenizer(), tmp_path / "m.gguf")
    result = pplmeter.score(path, TEXT, window=64)
    assert result.loss == compute_expected_loss(model)
    assert (result.model, result.quantization) == (str(path), "GGUF F32")
    assert result.bits_per_weight == pytest.approx(32, rel=1e-3)
    assert ["llama.cpp's kernels" in caveat for caveat in result.caveats] == [True]


@require_program("llama-perplexity")
@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_loss_matches_llama_perplexity(variant, tmp_path):
    model = make_model_variant(variant)
    path = write_gguf(model, train_bpe_tokenizer(), tmp_path / "m.gguf")
    expected = run_llama_perplexity(path, *"-ctk f32 -ctv f32 -fa off".split())
    result = pplmeter.score(path, TEXT.strip(), window=64, protocol="llama-cpp")
    assert result.loss == pytest.approx(expected, rel=1e-4)  # its GELU is 16-bit


@pytest.mark.parametrize("quantization_type", ["Q8_0", "Q4_K_M", "Q4_0"])
def test_quantized_loss_matches_the_transformers_loader(quantization_type, tmp_path):
    path = CHECKPOINT_FIXTURES / f"llama-{quantization_type}.gguf"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINT_FIXTURES, gguf_file=path.name, dtype="float32"
    )
    tokenizer = open_model(path, None, Options()).tokenizer
    reference = CHECKPOINT_FIXTURES / "llama-Q8_0.gguf"
    for _ in "measured", "cached":
        (row,) = pplmeter.compare(reference, path, TEXT, window=64, out=tmp_path)
        assert row.loss == compute_expected_loss(model, tokenizer)
    # No row of this model is long enough for Q4_K.
    assert row.quantization.split()[1] == quantization_type.replace("Q4_K_M", "mixed")
    assert row.stored_bytes == sum(t.n_bytes for t in gguf.GGUFReader(path).tensors)
    assert row.bits_per_weight == 8 * row.stored_bytes / model.num_parameters()


@require_program("llama-server")
def test_unverified_hub_file_runs_on_llama_cpp(gguf_path, mock_hub):
    (directory := mock_hub.root / "team/new-GGUF").mkdir()
    keys = {"{arch}.logit_scale": 2.0}
    path = rewrite_gguf(gguf_path, directory / "m-F32.gguf", "granite", keys)
    expected = pplmeter.score(path, TEXT)
    for name in "team/new-GGUF", "team/new-GGUF:F32:llama.cpp":
        result = pplmeter.score(name, TEXT)
        assert (result.model, result.loss) == (f"{name} (m-F32.gguf)", expected.loss)
