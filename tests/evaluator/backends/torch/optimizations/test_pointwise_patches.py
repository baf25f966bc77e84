"""Each class in the tables of patches computes what its patch computes."""

import pkgutil
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import LONG_TEXT
from pplmeter.backends.torch.decoder import Decoder
from pplmeter.backends.torch.model_split import UnsplitModel
from pplmeter.backends.torch.optimizations import pointwise_patches
lazy from pplmeter.backends.torch.ops.cpu import pointwise


def assert_patch_matches_forward(module, iter_patches):
    """Check that `iter_patches` replaces the forward of `module` with an equal one."""
    # The range is wide, so that a clamp or a threshold would show.
    magnitudes = torch.logspace(-2, 3, 40)[:, None]
    x = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0)) * magnitudes
    decoder = Decoder(UnsplitModel(module), torch.zeros(1, 1), is_half=False)
    with torch.no_grad(), ExitStack() as stack:
        expected = module(x)
        for patch in iter_patches(decoder):
            stack.enter_context(patch)
        assert "forward" in vars(module)
        errors = (module(x) - expected).norm(dim=-1)
    assert (errors <= 1e-5 * (expected.norm(dim=-1) + 0.1)).all()


@pytest.mark.parametrize("class_name", sorted(pointwise_patches.UNFUSED_GELU_CLASSES))
def test_fused_gelu_matches_listed_class(class_name):
    module = pkgutil.resolve_name(class_name)()
    assert_patch_matches_forward(module, pointwise_patches.patch_unfused_gelus)


@tiny_models.requires_x86
@pytest.mark.parametrize("class_name", pointwise_patches.ACTIVATION_COEFFICIENTS)
def test_compiled_activation_matches_listed_class(class_name):
    module = pkgutil.resolve_name(class_name)()
    assert_patch_matches_forward(module, pointwise_patches.patch_activations)


@tiny_models.requires_x86
@pytest.mark.parametrize("class_name", sorted(pointwise_patches.GATED_MLP_CLASSES))
def test_gated_mlp_matches_listed_class(class_name):
    """The MLP has only these four attributes, so a forward that reads more fails."""
    torch.manual_seed(0)
    mlp = object.__new__(pkgutil.resolve_name(class_name))
    nn.Module.__init__(mlp)
    mlp.gate_proj, mlp.up_proj = nn.Linear(8, 24), nn.Linear(8, 24)
    mlp.act_fn, mlp.down_proj = nn.SiLU(), nn.Linear(24, 8)
    assert_patch_matches_forward(mlp, pointwise_patches.patch_activations)


@tiny_models.requires_x86
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_every_activation_of_every_batch_is_compiled(
    model_type, word_tokenizer, batch_counter, spy_on
):
    model = tiny_models.make_model(model_type)
    pplmeter.score(model, LONG_TEXT, word_tokenizer, 64, 32)  # fills the probe cache
    spy, batch_counter.count = spy_on(pointwise, "activate_elements"), 0
    attributes = [set(vars(module)) for module in model.modules()]
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 64, 32)
    assert spy.call_count == model.config.num_hidden_layers * batch_counter.count
    assert "fused_gelu" not in result.shortcuts
    assert [set(vars(module)) for module in model.modules()] == attributes
