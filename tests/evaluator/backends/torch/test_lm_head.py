"""The LM head is tiled where that is exact, with few device calls."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import SHORT_IDS, score_and_check
from pplmeter.backends.lm_head import to_byte_rows
from pplmeter.backends.torch.lm_head import TorchLMHead
from pplmeter.backends.torch.model_split import ProbeOutput, SplitModel, SplitPoint
from pplmeter.backends.torch.ops.linear import make_torch_linear
lazy from pplmeter.backends.torch.ops.cpu import pointwise

ELEMENTWISE_POSTPROCESSORS = {
    "mild cap": lambda x: 1000 * torch.tanh(x / 1000),
    "mild scale": lambda x: x * 1.00001,
    "distant clamp": lambda x: x.clamp(max=50),
    "in place": lambda x: x.mul_(0.5),
}
POSTPROCESSORS = ELEMENTWISE_POSTPROCESSORS | {
    "normalized": lambda x: x.log_softmax(-1),
    "large rows scaled": lambda x: x / (x.amax(-1, keepdim=True) / 50).clamp(min=1),
    "first id masked": lambda x: x.index_fill(-1, torch.tensor(0), -np.inf),
    "tile masked": lambda x: x.index_fill(-1, torch.arange(3072, 6144), -np.inf),
    "by position": lambda x: x * (1 + torch.arange(x.shape[1])[:, None] / 50),
}


class PostprocessedLlama(transformers.LlamaForCausalLM):
    """An architecture that applies the attribute `postprocess` to its logits."""

    def forward(self, **kwargs):
        output = super().forward(**kwargs)
        output.logits = self.postprocess(output.logits)
        return output


class LargestTensorTracker(torch.overrides.TorchFunctionMode):
    """Records the element count of the largest output with `column_count` columns."""

    def __init__(self, column_count):
        super().__init__()
        self.column_count, self.max_size = column_count, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if getattr(output, "shape", ())[-1:] == (self.column_count,):
            self.max_size = max(self.max_size, output.numel())
        return output


class DeviceCallRecorder(TorchDispatchMode):
    """Logs calls on the meta device, where any sync but a copy to the host raises."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args):
            if kwargs.get("device") == torch.device("cpu"):
                self.events.append("sync")
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype"))
            if not function.is_view:
                self.events.append("call")
        return function(*args, **kwargs)


@pytest.mark.parametrize("name", POSTPROCESSORS)
def test_only_elementwise_postprocessing_is_tiled(name, word_tokenizer):
    torch.manual_seed(0)
    model = PostprocessedLlama(tiny_models.make_config("llama", vocab_size=7000)).eval()
    model.postprocess = POSTPROCESSORS[name]
    token_ids = [token_id % 1000 + 3 for token_id in SHORT_IDS]
    result = score_and_check(model, word_tokenizer, token_ids)
    is_tiled = "tiled_head" in result.shortcuts
    assert is_tiled == (name in ELEMENTWISE_POSTPROCESSORS), result.fallbacks
    assert "IndexError" not in result.fallbacks.get("tiled_head", "")  # fatal on a GPU


def test_head_whose_hook_changes_its_input_is_not_tiled(word_tokenizer):
    model = tiny_models.make_model()
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.00001)
    assert "tiled_head" in score_and_check(model, word_tokenizer).fallbacks


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_logits_of_a_whole_window_are_never_allocated(model_type, word_tokenizer):
    model = tiny_models.make_model(
        model_type, max_position_embeddings=4096, vocab_size=20_000
    )
    text = tiny_models.make_text(tiny_models.make_token_ids(1500))
    with LargestTensorTracker(20_000) as tracker:
        pplmeter.score(model, text, word_tokenizer, 1500)
    assert 0 < tracker.max_size <= 1500 * 20_000 / 10


@tiny_models.requires_x86
def test_compiled_head_gives_exact_kl_with_masked_tokens(
    word_tokenizer, set_kernel_speedup, spy_on
):
    set_kernel_speedup(2.0)
    spy = spy_on(pointwise, "exponentiate_rows")
    reference = tiny_models.make_model("gptj", n_positions=2200)
    candidate = tiny_models.add_noise(reference, 0.02)
    reference.lm_head.bias.data[:3] = -1e30
    token_ids = tiny_models.make_token_ids(2200)
    text = tiny_models.make_text(token_ids)
    (row,) = pplmeter.compare(reference, candidate, text, word_tokenizer, window=2200)
    p = tiny_models.compute_log_probs(reference, token_ids)[:-1]
    q = tiny_models.compute_log_probs(candidate, token_ids)[:-1]
    assert row.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)
    assert sum(call.args[0].numel() for call in spy.call_args_list) >= 3 * p.numel()


def test_accelerator_block_takes_few_calls_and_syncs_only_at_its_end():
    with torch.device("meta"):
        model = tiny_models.make_model(vocab_size=128_256).bfloat16()
        hidden_states = torch.empty(1024, 32, dtype=torch.bfloat16)
        logits = torch.empty(16, 128_256, dtype=torch.bfloat16)
    probe_output = ProbeOutput(hidden_states[:16], logits)
    model_split = SplitModel(model, SplitPoint("model", None, None, probe_output))
    head = TorchLMHead(model_split, probe_output, make_torch_linear)
    reference_bytes = to_byte_rows(torch.zeros(1024, 32, dtype=torch.bfloat16))
    targets = np.zeros(1024, np.int64)
    with torch.no_grad(), DeviceCallRecorder() as recorder:
        metrics = head.compare_logits(hidden_states, targets, head, reference_bytes)
    events = recorder.events
    assert len(metrics["kl"]) == 1024
    assert events.count("sync") == 2  # each model's TileStatistics
    assert 50 < events.index("sync") and len(events) < 130
    assert len(events) - events.index("sync") < 5
