"""A loaded model gets stored results only if they are its own."""

from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pplmeter
from helpers import tiny_models
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter import PplmeterError

TOKEN_IDS = tiny_models.make_token_ids(320)
TEXT = tiny_models.make_text(TOKEN_IDS)
WINDOWS = {"window": 32, "stride": 32}


def scale_output(module, inputs, output, factor):
    return output * factor


def add_hook(model, factor):
    model.model.norm.register_forward_hook(partial(scale_output, factor=factor))


def add_hook_on_one_token(model, factor):
    def hook(module, inputs, output):
        is_target = (inputs[0] == TOKEN_IDS[170])[..., None]
        return torch.where(is_target, output + factor, output)

    model.model.embed_tokens.register_forward_hook(hook)


def patch_forward(model, factor):
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden_states: forward(hidden_states) * factor


def set_attribute(model, factor):
    model.model.layers[0].self_attn.scaling *= factor


def make_variant(modify, factor):
    modify(model := tiny_models.make_model(), factor)
    return model


each_modification = pytest.mark.parametrize(
    "modify", [add_hook, add_hook_on_one_token, patch_forward, set_attribute]
)


@each_modification
def test_each_variant_keeps_its_own_row(llama, word_tokenizer, tmp_path, modify):
    def compare(*factors, **options):
        candidates = {str(factor): make_variant(modify, factor) for factor in factors}
        rows = pplmeter.compare(
            llama, candidates, TEXT, word_tokenizer, **WINDOWS, **options
        )
        return [row.kl for row in rows]

    expected = compare(1.1, 2)
    assert expected[0] < expected[1]
    assert compare(1.1, 2, out=tmp_path) == pytest.approx(expected, rel=1e-4)
    assert compare(2, out=tmp_path) == pytest.approx(expected[1:], rel=1e-4)
    stored = pplmeter.load(tmp_path)
    assert [row.kl for row in stored] == pytest.approx(expected, rel=1e-4)


@each_modification
def test_another_reference_is_refused(word_tokenizer, tmp_path, modify):
    def score(factor):
        model = make_variant(modify, factor)
        return pplmeter.score(model, TEXT, word_tokenizer, **WINDOWS, out=tmp_path)

    assert score(1.1) == score(1.1)
    with pytest.raises(PplmeterError, match="different run .other outputs"):
        score(2)


def test_an_unmodified_model_is_only_spot_checked(
    llama, word_tokenizer, tmp_path, batch_counter
):
    for _ in range(2):
        pplmeter.score(llama, TEXT, word_tokenizer, **WINDOWS, out=tmp_path)
    assert batch_counter.windows == 10 + 2


def test_a_wrong_result_of_an_older_loader_is_not_reused(word_tokenizer, tmp_path):
    def compare():
        models = CHECKPOINT_FIXTURES / "original", CHECKPOINT_FIXTURES / "w4a16"
        text = tiny_models.make_text(range(3, 60))
        return pplmeter.compare(*models, text, word_tokenizer, out=tmp_path)[0]

    expected = compare()
    (path,) = tmp_path.glob(f"work/{expected.fingerprint}/*")
    with safe_open(path, "np") as file:
        notes = file.metadata()["notes"]
    tensors = load_file(path)
    save_file(tensors | {"loss": tensors["loss"] + 1}, path, {"notes": notes})
    assert compare().loss == pytest.approx(expected.loss)
