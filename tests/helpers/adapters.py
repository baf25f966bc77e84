"""PEFT adapters on tiny models."""

import copy

import peft
import torch

from helpers.checkpoints import update_json

CAUSAL_LM = {"task_type": "CAUSAL_LM"}
ADAPTER_CONFIGS = {
    "lora": peft.LoraConfig(**CAUSAL_LM),
    "no task type": peft.LoraConfig(),
    "dora": peft.LoraConfig(use_dora=True, **CAUSAL_LM),
    "lora on head": peft.LoraConfig(target_modules=["q_proj", "lm_head"], **CAUSAL_LM),
    "saved head": peft.LoraConfig(modules_to_save=["lm_head"], **CAUSAL_LM),
    "olora": peft.LoraConfig(init_lora_weights="olora", **CAUSAL_LM),
    "ia3": peft.IA3Config(**CAUSAL_LM),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=5, **CAUSAL_LM),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=5, **CAUSAL_LM),
}


def add_random_adapter(base, config=ADAPTER_CONFIGS["lora"]):
    """Return `base` as a PeftModel whose trainable weights are perturbed."""
    torch.manual_seed(1)
    model = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def update_adapter_config(directory, **changes):
    update_json(directory / "adapter_config.json", **changes)
