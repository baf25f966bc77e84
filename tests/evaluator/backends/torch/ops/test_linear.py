"""The GEMM kernels that wrap a library's or imitate torch's."""

import platform

import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import (
    LONG_TEXT,
    assert_float32_close,
    assert_losses_match,
    make_strided_tensor,
)
from pplmeter.backends.torch.ops import linear
from pplmeter.backends.torch.optimizations import autotune
from pplmeter.compat.torch import has_onednn_half_gemm

pytestmark = tiny_models.requires_x86
HEAP_SCRIPT = """import ctypes, os
import pplmeter
from helpers import tiny_models, torch_backend
from pplmeter.backends.torch.optimizations import autotune, registry

class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]

get_malloc_info = ctypes.CDLL(None).mallinfo2
get_malloc_info.restype = MallocInfo
model, tokenizer = torch_backend.make_long_model(), tiny_models.make_tokenizer()
autotune.benchmark_gemm = lambda *_: 2.0
registry.MAX_PACKED_BYTES = 0  # so that oneDNN is used
environment = dict(os.environ)
for lengths in range(2, 100), range(100, 440):
    texts = [tiny_models.make_text(tiny_models.make_token_ids(n)) for n in lengths]
    result = pplmeter.score(model, texts, tokenizer, per_document=True, batch_size=1)
    assert torch_backend.ONEDNN_KERNELS <= set(result.shortcuts)
    print(get_malloc_info().counts[7])  # bytes in use
assert not [name for name in os.environ.keys() - environment if "CAPACITY" in name]
"""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gpt2_uses_half_product_and_keeps_its_rounding(
    dtype, word_tokenizer, spy_on, monkeypatch
):
    monkeypatch.setattr(autotune, "benchmark_half_gemm", lambda *_: 2.0)
    spy = spy_on(linear, "compute_half_addmm")
    model, text = tiny_models.make_model("gpt2", n_embd=128).to(dtype), LONG_TEXT[:2000]
    result = pplmeter.score(model, text, word_tokenizer, 128, 64, batch_size=1)
    if has_onednn_half_gemm(dtype):
        assert "fast kernel" in result.fallbacks["half_product"] and not spy.called
    else:
        assert spy.call_count >= 8 * result.windows, result.fallbacks
        assert "half_product" in result.shortcuts
    assert_losses_match(result, model, word_tokenizer(text)["input_ids"])


def test_onednn_pads_row_counts_once_it_has_seen_many(monkeypatch, spy_on):
    monkeypatch.setattr(linear, "unpadded_shapes", set())
    spy = spy_on(linear, "run_onednn_linear")
    weight, bias = make_strided_tensor(5, 8).contiguous(), torch.arange(5.0)
    apply_linear = linear.make_onednn_linear(weight, bias)
    for length in 1, 75, *range(2, 520), 75:
        x = make_strided_tensor(2, length, 8)
        expected = x.double() @ weight.double().T + bias
        assert_float32_close(apply_linear(x), expected, 1e-5)
    row_counts = [call.args[0].numel() // 8 for call in spy.call_args_list]
    assert row_counts[1] == row_counts[-1] == 150
    assert len(set(row_counts)) <= linear.MAX_UNPADDED_SHAPES + 33


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for its heap")
def test_onednn_kernels_do_not_accumulate_on_uneven_documents(run_script, monkeypatch):
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        monkeypatch.delenv(name, raising=False)
    bytes_before, bytes_after = map(int, run_script(HEAP_SCRIPT))
    # A kernel takes about 0.7 MB. The 340 new lengths are padded to 11 row counts.
    assert bytes_after - bytes_before < 60e6


@tiny_models.requires_x86
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_16_bit_run_widens_its_head_and_keeps_its_loss(
    word_tokenizer, set_kernel_speedup, monkeypatch, dtype
):
    model = tiny_models.make_model("gptj").to(dtype)  # its head has a bias
    token_ids = tiny_models.make_token_ids(2000)
    arguments = model, tiny_models.make_text(token_ids), word_tokenizer, 128, 128
    set_kernel_speedup(2.0)
    assert "too few" in pplmeter.score(*arguments).fallbacks["half_product_head"]
    threshold = "pplmeter.backends.torch.optimizations.registry.MIN_TOKENS_TO_WIDEN"
    monkeypatch.setattr(threshold, 1000)
    result = pplmeter.score(*arguments)
    expected = tiny_models.compute_sliding_losses(model, token_ids, 128, 128)
    assert "half_product_head" in result.shortcuts
    assert result.loss == pytest.approx(sum(expected) / len(expected), rel=2e-6)
