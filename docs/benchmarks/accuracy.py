"""Full evaluations, checked against values that other tools computed."""

from collections.abc import Iterator
from typing import Any

import pplmeter

from .inputs import GPT2, SMOLLM2, get_data_path, read_wikitext
from .utils import BenchmarkRow, make_result_row

RELATIVE_TOLERANCE = 1e-4  # for floats; counts must be equal
# The options of each evaluation, and the expected fields of each of its results. They
# come from gpt2's logits summed in float64 (sliding, gptq), from lm-eval 0.4.13, and
# from llama-perplexity b9222 on an F32 GGUF. hf-guide is omitted: for gpt2 it has the
# same windows as sliding.
EVALUATIONS: list[tuple[dict[str, Any], list[dict[str, float]]]] = [
    (
        {"protocol": "sliding", "stride": [512, 1024]},
        [
            {"perplexity": 25.1703, "tokens_scored": 287_643, "bits_per_byte": 1.0326},
            {"perplexity": 29.9403, "tokens_scored": 287_363},
        ],
    ),
    ({"protocol": "gptq"}, [{"perplexity": 29.9508, "tokens_scored": 286_440}]),
    (
        {"protocol": "lm-eval"},
        [
            {
                "word_perplexity": 37.3695,
                "words_scored": 241_335,
                "bits_per_byte": 0.97687,
            }
        ],
    ),
    ({"protocol": "llama-cpp", "max_tokens": 8192}, [{"perplexity": 30.0119}]),
    ({"protocol": "llama-cpp"}, [{}]),
]


def check_fields(result: pplmeter.Result, expected_fields: dict[str, float]) -> None:
    for name, expected in expected_fields.items():
        actual = getattr(result, name)
        tolerance = 0 if isinstance(expected, int) else RELATIVE_TOLERANCE * expected
        assert abs(actual - expected) <= tolerance, (
            f"{name} is {actual} under protocol={result.protocol}; expected {expected}"
        )


def benchmark_protocols() -> Iterator[BenchmarkRow]:
    for options, expected_results in EVALUATIONS:
        returned = pplmeter.score(GPT2, read_wikitext(), device="cpu", **options)
        results = returned if isinstance(returned, list) else [returned]
        for result, expected_fields in zip(results, expected_results, strict=True):
            check_fields(result, expected_fields)
            yield make_result_row(result, expected=expected_fields)


def benchmark_languages() -> Iterator[BenchmarkRow]:
    for model_name in GPT2, SMOLLM2:
        for language in "en", "ko", "ja":
            corpus = pplmeter.read(get_data_path(f"udhr.{language}.txt"))
            result = pplmeter.score(model_name, corpus, window=1024, device="cpu")
            yield make_result_row(result, language=language)
