"""The identity under which the results of a loaded model or an adapter are stored."""

import copy
import hashlib
import json

import peft.helpers
import torch

import pplmeter
from helpers import tiny_models
from helpers.adapters import ADAPTER_CONFIGS, add_random_adapter, update_adapter_config
from helpers.checkpoints import TEXT, compute_expected_loss, get_identity, load_model


class QuantizedLayerStub(torch.nn.Module):
    def __init__(self, layer, step):
        super().__init__()
        self.layer, self.step = layer, step

    def forward(self, hidden_states):
        return (self.layer(hidden_states) / self.step).round() * self.step


def make_wrapped_model(step):
    model = tiny_models.make_model()
    model.model.norm = QuantizedLayerStub(model.model.norm, step)
    return model


def make_hooked_model(gain):
    model = tiny_models.make_model()
    model.model.norm.register_forward_hook(lambda _, __, output: gain * output)
    return model


def test_wrapped_layers_and_hooks_get_their_own_results(word_tokenizer, tmp_path):
    models = [*map(make_wrapped_model, [0.5, 1]), *map(make_hooked_model, [2, 3])]
    reference = tiny_models.make_model()
    rows = pplmeter.compare(reference, models, TEXT, word_tokenizer, out=tmp_path)
    assert [row.loss for row in rows] == [*map(compute_expected_loss, models)]
    assert get_identity(make_wrapped_model(1)) == get_identity(models[1])
    assert get_identity(make_hooked_model(2)) == get_identity(models[2])


def test_unmodified_model_keeps_the_hash_of_format_1(llama):
    config = llama.config.to_diff_dict() | {"transformers_version": None}
    buffers = [json.dumps(config, sort_keys=True, default=str).encode()]
    buffers += [b"[None, None]" for _ in llama.modules()]
    buffers += [weight.detach().numpy().tobytes() for weight in llama.parameters()]
    expected = hashlib.sha256(b"\xff".join(buffers)).hexdigest()
    assert get_identity(llama).contents_sha256 == expected


def test_saved_adapter_identity_covers_its_config_and_base(
    saved_adapter, model_directory, tmp_path
):
    adapter, _ = saved_adapter
    identities = {get_identity(model_directory), get_identity(adapter)}
    update_adapter_config(adapter, lora_alpha=99)
    identities.add(get_identity(adapter))
    tiny_models.make_model(seed=1).save_pretrained(tmp_path / "other")
    update_adapter_config(adapter, base_model_name_or_path=str(tmp_path / "other"))
    identities.add(get_identity(adapter))
    assert len(identities) == 4


def test_loaded_adapter_identity_covers_its_runtime_state(model_directory):
    model = add_random_adapter(load_model(model_directory))
    model.add_adapter("second", copy.deepcopy(ADAPTER_CONFIGS["lora"]))
    identities = {original := get_identity(model)}
    assert get_identity(copy.deepcopy(model)) == original
    with model.disable_adapter():
        identities.add(get_identity(model))
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        identities.add(get_identity(model))
    assert get_identity(model) == original
    model.set_adapter("second")
    identities.add(get_identity(model))
    assert len({identity.contents_sha256 for identity in identities}) == 4
