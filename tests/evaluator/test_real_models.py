"""Published models on short prefixes, against outside figures and outside tools."""

import math
import re

import numpy as np
import pytest
import torch
import transformers

import pplmeter
from helpers import tiny_models
from pplmeter.core.protocols import PROTOCOLS
from pplmeter.data.documents import build_documents
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options

DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [DISTILGPT2, "HuggingFaceTB/SmolLM2-135M"])
def test_own_logits(name, dtype, prose):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # On some CPUs the oracle takes a tenth of a second for each token in 16 bits.
    tokens, window, stride = (1000, 256, 96) if dtype == "float32" else (224, 128, 96)
    result = pplmeter.score(model, prose, None, window, stride, max_tokens=tokens)
    ids = tokenizer(prose, verbose=False)["input_ids"][:tokens]
    expected = np.mean(tiny_models.compute_sliding_losses(model, ids, window, stride))
    assert result.loss == pytest.approx(expected, rel=2e-5)
    assert "tiled_head" in result.shortcuts
    assert result.bytes_scored == len("".join(tokenizer.convert_ids_to_tokens(ids[1:])))


def test_int8_which_magnifies_any_change_in_rounding(prose):
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DISTILGPT2, quantization_config=settings, device_map="cpu"
    )
    result = pplmeter.score(model, prose, window=512, max_tokens=1000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    ids = tokenizer(prose, verbose=False)["input_ids"][:1000]
    expected = tiny_models.compute_sliding_losses(model, ids, 512, 256)
    np.testing.assert_allclose(result.tokens["loss"], expected, rtol=2e-5, atol=2e-4)


def test_llama_perplexitys_figure(wikitext_corpus):
    result = pplmeter.score(
        GPT2, wikitext_corpus, protocol="llama-cpp", max_tokens=8192
    )
    assert result.perplexity == pytest.approx(30.0119, rel=1e-4)
    assert re.fullmatch("[0-9a-f]{40}", result.revision)
    if not torch.cuda.is_available():
        assert (result.dtype, result.device) == ("float32", "cpu")


def test_wikitexts_three_strings(wikitext_corpus, data_directory):
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    (joined,) = tokenize_corpus(wikitext_corpus, tokenizer, Options()).documents
    assert len(joined.ids) == 287_644
    assert (
        joined.ids.tolist() == tokenizer("\n\n".join(wikitext_corpus.rows))["input_ids"]
    )
    (raw,) = build_documents(wikitext_corpus, PROTOCOLS["llama-cpp"], False)
    assert raw.data == (data_directory / "wiki.test.raw").read_bytes()[:-1]
    pages = build_documents(wikitext_corpus, PROTOCOLS["lm-eval"], False)
    assert (len(pages), sum(len(page.original) for page in pages)) == (62, 1_290_527)
    for page in pages:
        assert page.data.decode() == wikitext_detokenizer(
            {"page": page.original.decode()}
        )


def test_agrees_with_lm_eval(prose, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.api.metrics import bits_per_byte, weighted_perplexity
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks.wikitext import preprocess_wikitext as task

    pages = [
        f" \n = {n} = \n \n {prose[n : n + 700]} ( 1 @.@ 5 ) . \n" for n in (0, 700)
    ]
    (path := tmp_path / "wiki.test.raw").write_text("".join(pages), encoding="utf-8")
    corpus = pplmeter.read(f"wikitext2:{path}")
    harness, harness_results = HFLM(DISTILGPT2, device="cpu", max_length=512), []
    for page in build_documents(corpus, PROTOCOLS["lm-eval"], False):
        doc = {"page": page.original.decode()}
        request = Instance(
            "loglikelihood_rolling", doc, (task.wikitext_detokenizer(doc),), 0
        )
        harness_results.append(
            task.process_results(doc, harness.loglikelihood_rolling([request]))
        )
    assert len(harness_results) == 2
    result = pplmeter.score(harness.model, corpus, window=512, protocol="lm-eval")
    words = weighted_perplexity([item["word_perplexity"] for item in harness_results])
    assert math.log(result.word_perplexity) == pytest.approx(math.log(words), rel=1e-5)
    bits = bits_per_byte([item["bits_per_byte"] for item in harness_results])
    assert result.bits_per_byte == pytest.approx(bits, rel=1e-5)
