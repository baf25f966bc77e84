"""The caller's hooks and patches take effect, even where no probe would show them."""

import pkgutil
from contextlib import ExitStack
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.nn.utils import prune

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import (
    LONG_IDS,
    LONG_TEXT,
    SHORT_IDS,
    SHORT_TEXT,
    assert_losses_match,
    score_and_check,
)
from pplmeter.backends.torch.optimizations.probes import PROBE_LENGTH

LLAMA = "transformers.models.llama.modeling_llama"
PATCH_TARGETS = [
    f"{LLAMA}.LlamaMLP.forward",
    f"{LLAMA}.LlamaRMSNorm.forward",
    f"{LLAMA}.LlamaAttention.forward",
    f"{LLAMA}.apply_rotary_pos_emb",
    f"{LLAMA}.rotate_half",
    "transformers.activations.SiLUActivation.forward",
    "torch.nn.Linear.forward",
    "torch.nn.functional.linear",
    "torch.nn.functional.silu",
]


def clamp_unless_probe(x):
    """Clamp `x`, of shape (..., length, features), if it is longer than the probe."""
    return x.clamp(max=0.3) if x.shape[-2] > PROBE_LENGTH else x


@tiny_models.requires_x86
@pytest.mark.parametrize("target", PATCH_TARGETS)
def test_patch_of_a_library_takes_effect(
    target, word_tokenizer, set_kernel_speedup, monkeypatch
):
    set_kernel_speedup(2.0)
    model, original = tiny_models.make_model(), pkgutil.resolve_name(target)
    unpatched = pplmeter.score(model, LONG_TEXT, word_tokenizer, 50, 25)

    @wraps(original)
    def clamp_output(*args, **kwargs):
        output = original(*args, **kwargs)
        if isinstance(output, tuple):
            return clamp_unless_probe(output[0]), *output[1:]
        return clamp_unless_probe(output)

    monkeypatch.setattr(target, clamp_output)
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 50, 25)
    assert_losses_match(result, model, LONG_IDS)
    assert abs(result.tokens["loss"] - unpatched.tokens["loss"]).max() > 0.01


@pytest.mark.parametrize("token_count", [200, 1500])  # without and with Numba
@pytest.mark.parametrize("method", ["hook", "forward"])
@pytest.mark.parametrize(
    "model_type, module_name",
    [("gpt2", "transformer.h.0.mlp.act"), ("llama", "model.layers.0.mlp.act_fn")],
)
def test_modified_activation_takes_effect(
    model_type, module_name, method, token_count, word_tokenizer
):
    model = tiny_models.make_model(model_type)
    module = model.get_submodule(module_name)
    if method == "hook":
        module.register_forward_hook(lambda _, __, output: clamp_unless_probe(output))
    else:
        module.forward = lambda x: clamp_unless_probe(type(module).forward(module, x))
    token_ids = tiny_models.make_token_ids(token_count)
    text = tiny_models.make_text(token_ids)
    result = pplmeter.score(model, text, word_tokenizer, 50, 25)
    assert_losses_match(result, model, token_ids)


def quantize_per_tensor(x):
    """Round `x` to 4 bits, with one scale for all of its rows."""
    scale = x.abs().max() / 7
    return (x / scale).round() * scale


class Temperature:
    """A mutable setting that is not an attribute of the model."""

    value = 1.0

    def scale_output(self, _, __, logits):
        return logits / self.value


def add_closure_hook(model, temperature, _):
    model.lm_head.register_forward_hook(lambda _, __, y: y / temperature.value)


def add_partial_hook(model, temperature, _):
    model.lm_head.register_forward_hook(partial(Temperature.scale_output, temperature))


def add_pre_hook(model, temperature, _):
    model.lm_head.register_forward_pre_hook(lambda _, x: x[0] / temperature.value)


def add_model_hook(model, temperature, _):
    model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output[0] / temperature.value)
    )


def add_global_hook(model, temperature, stack):
    def scale_head_output(module, _, output):
        return output / temperature.value if module is model.lm_head else None

    stack.enter_context(
        nn.modules.module.register_module_forward_hook(scale_head_output)
    )


def wrap_forward(forward, temperature):
    @wraps(forward)
    def scale_logits(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits / temperature.value
        return output

    return scale_logits


def patch_instance(model, temperature, _):
    model.forward = wrap_forward(model.forward, temperature)


def patch_class_method(name, model, temperature, stack):
    method = wrap_forward(getattr(type(model), name), temperature)
    stack.enter_context(patch.object(type(model), name, method))


def change_class(model, temperature, _):
    class ScaledLlama(transformers.LlamaForCausalLM):
        forward = wrap_forward(transformers.LlamaForCausalLM.forward, temperature)

    model.__class__ = ScaledLlama


def add_accelerate_hook(model, temperature, _):
    class ScalingHook(ModelHook):
        def post_forward(self, module, output):
            return output / temperature.value

    add_hook_to_module(model.lm_head, ScalingHook())


def enter_function_mode(model, temperature, stack):
    class ScalingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            is_head = (
                function is nn.functional.linear and args[1:2] and args[1] is weight
            )
            return output / temperature.value if is_head else output

    weight = model.lm_head.weight
    stack.enter_context(ScalingMode())


INSTALLERS = {
    "closure": add_closure_hook,
    "partial": add_partial_hook,
    "pre-hook": add_pre_hook,
    "model hook": add_model_hook,
    "global hook": add_global_hook,
    "instance forward": patch_instance,
    "class forward": partial(patch_class_method, "forward"),
    "class __call__": partial(patch_class_method, "__call__"),
    "subclass": change_class,
    "accelerate": add_accelerate_hook,
    "function mode": enter_function_mode,
}


@pytest.mark.parametrize("installer", INSTALLERS)
def test_state_of_custom_code_may_change_between_calls(installer, word_tokenizer):
    model, temperature = tiny_models.make_model(), Temperature()
    losses = {score_and_check(model, word_tokenizer).loss}
    with ExitStack() as stack:
        INSTALLERS[installer](model, temperature, stack)
        for temperature.value in 1.0, 2.0, 4.0:
            losses.add(score_and_check(model, word_tokenizer).loss)
    assert max(losses) - min(losses) > 0.1
    assert (
        "tiled_head"
        in score_and_check(tiny_models.make_model(), word_tokenizer).shortcuts
    )


@pytest.mark.parametrize(
    "module_name", ["lm_head", "model.norm", "model.layers.1.mlp.down_proj"]
)
def test_hook_receives_every_position_of_a_window(module_name, word_tokenizer):
    """The hook depends on unscored positions, and is the identity on the probe."""

    def subtract_first_position(_, inputs):
        (x,) = inputs
        return torch.cat([x[:, :PROBE_LENGTH], x[:, PROBE_LENGTH:] - x[:, :1]], dim=1)

    model = tiny_models.make_model()
    model.get_submodule(module_name).register_forward_pre_hook(subtract_first_position)
    score_and_check(model, word_tokenizer)


def test_head_that_quantizes_its_input_per_tensor_is_not_split(word_tokenizer):
    class QuantizedLinear(nn.Linear):
        def forward(self, x):
            return super().forward(torch.stack(list(map(quantize_per_tensor, x))))

    model = tiny_models.make_model()
    model.lm_head.__class__ = QuantizedLinear
    result = pplmeter.score(model, SHORT_TEXT, word_tokenizer, 48, 24)
    assert "split" in result.fallbacks
    assert_losses_match(result, model, SHORT_IDS)


def test_pruning_mask_may_change_between_calls(word_tokenizer):
    model = tiny_models.make_model()
    prune.identity(model.lm_head, "weight")
    score_and_check(model, word_tokenizer)
    model.lm_head.weight_mask[:, :16] = 0
    score_and_check(model, word_tokenizer)


@pytest.mark.parametrize("hooked_index", [0, 1])
def test_hook_on_the_head_takes_effect_in_a_comparison(hooked_index, word_tokenizer):
    models, temperature = [tiny_models.make_model() for _ in range(2)], Temperature()
    models[hooked_index].lm_head.register_forward_hook(temperature.scale_output)
    token_ids = SHORT_IDS[:100]
    for temperature.value in 1.0, 2.0:
        (row,) = pplmeter.compare(
            *models, tiny_models.make_text(token_ids), word_tokenizer
        )
        p, q = (
            tiny_models.compute_log_probs(model, token_ids)[:-1] for model in models
        )
        expected = (p.exp() * (p - q)).sum(1).mean().item()
        assert row.kl == pytest.approx(expected, rel=1e-4, abs=1e-6)
