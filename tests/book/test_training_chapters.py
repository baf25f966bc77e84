"""Part two as a reader follows it: the visible code, pasted into one file."""

import html
import re
import sys
from contextlib import chdir

import numpy as np
import pytest

import tangle

# From get_4bit_type("nf4") of bitsandbytes, to five places.
NF4_LEVELS = [-1, -0.69619, -0.52507, -0.39492, -0.28444, -0.18477, -0.09105, 0]
NF4_LEVELS += [0.07958, 0.16093, 0.24611, 0.33792, 0.44071, 0.56262, 0.72296, 1]


def list_chapters(edition, last):
    pages = sorted((tangle.ROOT / "docs" / edition).glob("*.md"))
    return [page for page in pages if "09" <= page.name[:2] <= last]


def join_visible_code(pages):
    return "\n\n".join(
        block.code
        for page in pages
        for block in tangle.iter_blocks(page.name, page.read_text(encoding="utf-8"))
        if "source" in block.attributes and not block.targets
    )


@pytest.fixture(scope="module", params=tangle.EDITIONS)
def namespace(request):
    """The globals after running the visible code of chapters 9 to 11."""
    variables = {}
    with chdir(tangle.ROOT):
        exec(join_visible_code(list_chapters(request.param, last="11")), variables)
    return variables


@pytest.mark.parametrize(
    ("edition", "site_directory"), [("ko", "site"), ("ja", "site/ja")]
)
def test_visible_code_prints_the_outputs_on_the_pages(
    edition, site_directory, built_project
):
    pages = list_chapters(edition, last="14")
    command = sys.executable, "-B", "-X", "utf8", "-c", join_visible_code(pages)
    output = built_project.run(*command, OPENBLAS_NUM_THREADS="1")
    pages_html = "".join(
        built_project.read(f"{site_directory}/{page.stem}.html") for page in pages
    )
    expected_outputs = re.findall(r'(?s)<code class="no-copy">(.*?)</code>', pages_html)
    assert len(expected_outputs) > 30
    assert output == "".join(html.unescape(text) + "\n" for text in expected_outputs)


@pytest.mark.parametrize(
    "text", ["", "\0", "\r\n\t", "\U0010ffff" * 9, "손실と損失 🦉 e\u0301", "a" * 200]
)
def test_compression_round_trips_at_the_size_of_the_loss(namespace, text):
    ids = namespace["encode"](text)
    compressed = namespace["compress_ids"](ids)
    assert (
        namespace["decode"](namespace["decompress_ids"](compressed, len(ids))) == text
    )
    bits = -sum(
        np.log2(namespace["predict_probabilities"](ids[:t])[i])
        for t, i in enumerate(ids)
    )
    assert 8 * len(compressed) < bits + 8.1


def test_gradients_match_finite_differences(namespace):
    model = [matrix.astype(float) for matrix in namespace["model"]]
    contexts, targets = np.array([[5, 5], [5, 7], [7, 5]]), np.array([7, 5, 7])
    gradients = namespace["compute_gradients"](model, contexts, targets)
    base_loss = namespace["compute_losses"](model, contexts, targets).mean()
    for matrix, gradient in zip(model, gradients, strict=True):
        for column in range(matrix.shape[1]):
            matrix[5, column] += 1e-7
            perturbed_loss = namespace["compute_losses"](
                model, contexts, targets
            ).mean()
            matrix[5, column] -= 1e-7
            assert (perturbed_loss - base_loss) / 1e-7 == pytest.approx(
                gradient[5, column], abs=1e-5
            )


def test_nf4_has_the_published_levels_and_takes_the_nearest(namespace):
    assert namespace["NF4_LEVELS"] == pytest.approx(NF4_LEVELS, abs=1e-5)
    weights = np.linspace(-3, 3, 32)
    nearest = [
        3 * min(NF4_LEVELS, key=lambda level: abs(3 * level - w)) for w in weights
    ]
    assert namespace["fake_quantize_nf4"](weights) == pytest.approx(nearest, abs=1e-4)
