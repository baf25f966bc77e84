"""transformers still has the private names that pplmeter.compat.transformers uses."""

import inspect
from types import SimpleNamespace

import peft
import torch
import transformers

from helpers import tiny_models
from pplmeter.compat import transformers as compat


def test_attention_implementation_is_read_and_reset():
    config = transformers.LlamaConfig(attn_implementation="eager")
    assert compat.get_attention_implementation(config) == "eager"
    compat.reset_attention_implementation(config)
    assert compat.get_attention_implementation(config) is None


def test_fused_experts_expose_their_gate_function():
    experts = tiny_models.make_model("qwen3_moe").model.layers[0].mlp.experts
    gate, up = torch.randn(2, 3, 8)
    actual = compat.get_expert_gate_function(experts)(torch.cat([gate, up], 1))
    torch.testing.assert_close(actual, torch.nn.functional.silu(gate) * up)


def test_peft_still_reads_the_checkpoint_key_mapping():
    source = inspect.getsource(peft.PeftModel.from_pretrained)
    assert "_checkpoint_conversion_mapping" in source
    model = SimpleNamespace(_checkpoint_conversion_mapping={"old": "new"})
    assert compat.get_checkpoint_key_mapping(model) == {"old": "new"}
