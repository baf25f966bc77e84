"""The time that the tokenization word cache saves in a sampled score() of a long text.

The model is tiny and the text repeats WikiText-2, so the ratio is an upper bound.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pplmeter
from pplmeter.data.tokenization import document

from .inputs import save_tiny_model, write_text_file
from .utils import BenchmarkRow, measure_speedup

TEXT_MEGABYTES = 20
PRECISION, WINDOW = 0.01, 128


def benchmark_word_cache() -> Iterator[BenchmarkRow]:
    """The row's `seconds` is with the cache, and its `other_seconds` is without."""
    with TemporaryDirectory() as directory:
        save_tiny_model(directory, "llama", 50_257, 16)
        path = write_text_file(Path(directory), TEXT_MEGABYTES)

        def score_text(min_cached_bytes: float) -> float:
            with patch.object(document, "MIN_BYTES_FOR_WORD_CACHE", min_cached_bytes):
                corpus = pplmeter.read(path)
                result = pplmeter.score(
                    directory, corpus, window=WINDOW, precision=PRECISION
                )
            return result.loss

        row = measure_speedup(partial(score_text, math.inf), partial(score_text, 0))
    yield {"size": TEXT_MEGABYTES, "precision": PRECISION, "window": WINDOW} | row
