"""The effect of six quantization formats on a real model, in three languages."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import pplmeter

from .gguf_writer import write_gguf_variants
from .inputs import SMOLLM2, get_data_path, read_wikitext
from .utils import BenchmarkRow, make_result_row

MODEL_SUFFIXES = "bfloat16", "int8", "nf4"
GGUF_TYPES = "Q8_0", "Q4_K_M", "Q4_0"
WINDOW = 1024  # also the stride


def benchmark_quantization() -> Iterator[BenchmarkRow]:
    corpora_and_sample_sizes = {
        "wikitext2": (read_wikitext(), 24),
        "udhr.ko": (pplmeter.read(get_data_path("udhr.ko.txt")), None),
        "udhr.ja": (pplmeter.read(get_data_path("udhr.ja.txt")), None),
    }
    with TemporaryDirectory() as directory:
        paths = write_gguf_variants(SMOLLM2, directory, *GGUF_TYPES)
        candidates = {suffix: f"{SMOLLM2}:{suffix}" for suffix in MODEL_SUFFIXES}
        candidates |= {gguf_type: paths[gguf_type] for gguf_type in GGUF_TYPES}
        for name, (corpus, sample_size) in corpora_and_sample_sizes.items():
            results = pplmeter.compare(
                SMOLLM2,
                candidates,
                corpus,
                window=WINDOW,
                stride=WINDOW,
                sample=sample_size,
                device="cpu",
            )
            yield make_result_row(results[0].reference, text=name, kind="reference")
            for result in results:
                yield make_result_row(result, text=name, kind=result.model)
