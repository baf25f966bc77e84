"""Each private name of torch behaves as its public counterpart shows."""

import sys

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from helpers import tiny_models
from pplmeter.compat import torch as compat


def ignore_call(*_):
    pass


def test_own_parameters_match_named_parameters():
    layer = nn.Linear(2, 3, bias=False)
    layer.child = nn.Linear(2, 3)
    expected = dict(layer.named_parameters(recurse=False))
    assert compat.get_own_parameters(layer) == expected


def test_persistent_buffers_match_the_state_dict():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("transient", torch.ones(1), persistent=False)
    module.register_buffer("empty", None)
    assert compat.get_persistent_buffers(module) == module.state_dict()


def test_only_a_direct_submodule_is_a_child():
    module = nn.ModuleDict({"outer": nn.ModuleDict({"inner": nn.Identity()})})
    assert compat.has_child(module, "outer")
    assert not compat.has_child(module, "inner")
    assert not compat.has_child(module, "training")


def test_forward_hooks_are_listed_in_call_order():
    module = nn.Identity()
    with module.register_forward_hook(ignore_call):
        with module.register_forward_pre_hook(print, with_kwargs=True):
            assert compat.get_forward_hooks(module) == [print, ignore_call]
    assert compat.get_forward_hooks(module) == []


@pytest.mark.parametrize(
    "register_hook",
    [
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ],
)
def test_global_hook_is_detected(register_hook):
    with register_hook(ignore_call):
        assert compat.has_global_forward_hooks()
    assert not compat.has_global_forward_hooks()


def test_function_and_dispatch_modes_are_counted():
    assert compat.count_active_modes() == 0
    with BaseTorchFunctionMode():
        assert compat.count_active_modes() == 1
        with FlopCounterMode(display=False):
            assert compat.count_active_modes() == 2


def test_disabled_function_bypasses_modes():
    class DoublingMode(BaseTorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            return 2 * super().__torch_function__(*args, **kwargs)

    x = torch.ones(())
    with DoublingMode():
        outputs = torch.neg(x), compat.disable_torch_function(torch.neg)(x)
    assert outputs == (-2, -1)


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP is Linux's")
def test_extension_library_resolves_torchs_openmp_runtime():
    library, thread_count = compat.load_extension_library(), torch.get_num_threads()
    assert library.GOMP_parallel
    assert library.omp_get_max_threads() == thread_count


@tiny_models.requires_x86
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_linear_matches_torch(has_bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 5, bias=has_bias), torch.randn(2, 3, 8)
    with torch.no_grad():
        actual = compat.run_onednn_linear(x, layer.weight, layer.bias)
        torch.testing.assert_close(actual, layer(x))


@tiny_models.requires_x86
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_gemm_support_matches_onednns_log(dtype, capfd):
    x = torch.ones(128, 128, dtype=dtype)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        x @ x
    assert compat.has_onednn_half_gemm(dtype) == (",exec," in capfd.readouterr().out)
