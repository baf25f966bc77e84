"""The tokenizer that is rebuilt from a GGUF header."""

import copy
import json
import os
from pathlib import Path

import gguf
import pytest
import transformers
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import pplmeter
from benchmarks.gguf_writer import write_gguf
from helpers.gguf_models import (
    TEXT,
    compute_expected_loss,
    make_model_variant,
    make_sentencepiece_tokenizer,
    require_program,
    rewrite_gguf,
    run_llama_tokenize,
    train_bpe_tokenizer,
)
from pplmeter import PplmeterError
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.loaders.gguf.tokenizer import (
    PRE_TYPES,
    find_unsupported_tokenizer,
    load_gguf_tokenizer,
)

TRAINED_TYPES = ["gpt-2", "smollm", "llama-bpe", "sentencepiece"]
# Contractions, digits, case, marks and whitespace, on which the pre-tokenizers differ.
HARD_TEXT = (
    "  It'S we'll I'M camelCaseHTTPServer 1234567 3.14 ½٣ a(b) ?!\n/x e\u0301t\u00e9"
    " \t\n \r\n\n   b</s> a</s>\nb 강물이 川が 🦙 नमस्ते<|endoftext|>     the  "
)


def make_tokenizer(pre_type):
    if pre_type == "sentencepiece":
        return make_sentencepiece_tokenizer()
    return train_bpe_tokenizer(pre_type)


@pytest.fixture(scope="module")
def unsplit_gguf(tmp_path_factory):
    """A GGUF whose merges cross every boundary, so that each split changes the ids."""
    pieces = [HARD_TEXT[start : start + 3] for start in range(len(HARD_TEXT))]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = byte_level
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=byte_level.alphabet()
    )
    backend.train_from_iterator(pieces, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    model = make_model_variant("llama", vocab_size=len(tokenizer))
    return write_gguf(model, tokenizer, tmp_path_factory.mktemp("unsplit") / "m.gguf")


def iter_both_orders(model, tokenizer, path):
    """Yield (models, tokenizers), with the GGUF as candidate and then as reference."""
    yield (model, path), [tokenizer, None]
    yield (path, model), [None, tokenizer]


@pytest.mark.parametrize("pre_type", TRAINED_TYPES)
def test_kl_against_the_source_model_is_zero(gguf_source_model, pre_type, tmp_path):
    tokenizer = make_tokenizer(pre_type)
    path = write_gguf(gguf_source_model, tokenizer, tmp_path / "m.gguf", pre_type)
    for pair, tokenizers in iter_both_orders(gguf_source_model, tokenizer, path):
        (row,) = pplmeter.compare(*pair, TEXT, tokenizers, 64)
        assert row.ratio == pytest.approx(1) and abs(row.kl) < 1e-6


@require_program("llama-tokenize")
@pytest.mark.parametrize("pre_type", PRE_TYPES)
def test_bpe_ids_match_llama_tokenize(unsplit_gguf, pre_type, tmp_path):
    keys = {"tokenizer.ggml.pre": pre_type, "tokenizer.ggml.add_bos_token": None}
    path = rewrite_gguf(unsplit_gguf, tmp_path / "m.gguf", keys=keys)
    tokenizer = load_gguf_tokenizer(GgufFile([path]))
    assert tokenizer(HARD_TEXT).input_ids == run_llama_tokenize(path, HARD_TEXT)


@require_program("llama-tokenize")
@pytest.mark.parametrize(
    "name, adds_space, space_run",
    [("Llama", True, "▁▁"), ("Phi-3", True, "▁▁"), ("Gemma", False, "  ")],
)
def test_sentencepiece_ids_match_llama_tokenize(
    gguf_source_model, name, adds_space, space_run, tmp_path
):
    tokenizer = make_sentencepiece_tokenizer()
    source = write_gguf(gguf_source_model, tokenizer, tmp_path / "source.gguf")
    fields = gguf.GGUFReader(source).fields
    tokens, types = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type")
    )
    added_ids = slice(len(tokenizer), len(tokenizer) + 2)
    tokens[added_ids] = space_run, "<|endoftext|>"
    run_type = TokenType.USER_DEFINED if name == "Gemma" else TokenType.NORMAL
    types[added_ids] = int(run_type), int(TokenType.NORMAL)
    keys = {
        "general.name": name,
        "tokenizer.ggml.add_space_prefix": adds_space,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
    }
    path = rewrite_gguf(source, tmp_path / "m.gguf", keys=keys)
    rebuilt, text = load_gguf_tokenizer(GgufFile([path])), HARD_TEXT + TEXT
    assert rebuilt(text).input_ids == run_llama_tokenize(path, text)
    assert "▁▁" in rebuilt.get_vocab()


@pytest.mark.skipif(
    "LLAMA_CPP_SOURCE" not in os.environ,
    reason="LLAMA_CPP_SOURCE does not name a checkout of llama.cpp",
)
def test_llama_cpp_vocabulary_tests_pass():
    tested_count = 0
    for inputs in Path(os.environ["LLAMA_CPP_SOURCE"], "models").glob("*.gguf.inp"):
        file = GgufFile([inputs.with_suffix("")])
        if find_unsupported_tokenizer(file) is None:
            texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
            lines = inputs.with_suffix(".out").read_text().splitlines()
            encoded = load_gguf_tokenizer(file)(texts, add_special_tokens=False)
            assert encoded.input_ids == [[*map(int, line.split())] for line in lines]
            tested_count += 1
    assert tested_count


def test_kl_is_measured_if_few_tokens_differ(gguf_source_model, tmp_path):
    """SmolLM2's GGUF isolates digits, and its transformers tokenizer does not."""
    tokenizer = train_bpe_tokenizer()
    path = write_gguf(gguf_source_model, tokenizer, tmp_path / "m.gguf", "smollm")
    words, digits = "The river rose, then fell. " * 90, "In 12 more."
    for pair, tokenizers in iter_both_orders(gguf_source_model, tokenizer, path):
        (row,) = pplmeter.compare(*pair, words + digits, tokenizers, max_ratio=1.01)
        assert row.passed and "the reference's tokens" in row.caveats[-1]
        (row,) = pplmeter.compare(*pair, digits * 20, tokenizers)
        assert row.kl is None


def test_kl_is_measured_if_the_converter_omitted_a_token(gguf_source_model, gguf_path):
    tokenizer = copy.deepcopy(train_bpe_tokenizer())
    tokenizer.add_tokens(["<image>"])
    (row,) = pplmeter.compare(gguf_source_model, gguf_path, TEXT, [tokenizer, None], 64)
    assert abs(row.kl) < 1e-6 and len(row.caveats) == 1


def test_kl_is_not_measured_for_a_different_vocabulary(gguf_source_model, tmp_path):
    tokenizer = train_bpe_tokenizer("smollm")
    path = write_gguf(gguf_source_model, tokenizer, tmp_path / "m.gguf")
    tokenizers = [train_bpe_tokenizer(), None]
    (row,) = pplmeter.compare(gguf_source_model, path, TEXT, tokenizers)
    assert row.kl is None


def test_unknown_pre_tokenizer_is_not_rebuilt(gguf_source_model, tmp_path):
    tokenizer = train_bpe_tokenizer()
    path = write_gguf(gguf_source_model, tokenizer, tmp_path / "m.gguf", "unheard-of")
    with pytest.raises(PplmeterError, match="unheard-of.*`tokenizer`"):
        pplmeter.score(gguf_source_model, TEXT, path)


def test_gguf_file_is_accepted_as_a_tokenizer(
    gguf_source_model, gguf_path, run_cli, tmp_path
):
    gguf_source_model.save_pretrained(tmp_path)
    (text_path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    flags = "--tokenizer", gguf_path, "--data", text_path, "--window", 64, "--json"
    _, stdout, _ = run_cli("score", tmp_path, *flags)
    assert json.loads(stdout)["loss"] == compute_expected_loss(gguf_source_model)
