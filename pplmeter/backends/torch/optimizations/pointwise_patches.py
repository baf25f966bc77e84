"""Fused activations, for modules that allocate a large tensor in each of many steps.

Modules are recognized by the qualified name of their class, so that no model's code is
imported to look one up.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from pplmeter.backends.torch.decoder import Decoder, Patches, get_qualified_name
from pplmeter.backends.torch.ops import activations
from pplmeter.compat.torch import get_forward_hooks
from pplmeter.models.custom_code import has_library_forward
from pplmeter.models.patching import patch_attr
lazy from pplmeter.backends.torch.ops.cpu import pointwise

UNFUSED_GELU_CLASSES = frozenset(
    {
        "transformers.activations.FastGELUActivation",
        "transformers.activations.NewGELUActivation",
    }
)
ACTIVATION_COEFFICIENTS = {
    **dict.fromkeys(sorted(UNFUSED_GELU_CLASSES), activations.GELU),
    "transformers.activations.GELUTanh": activations.GELU,
    "transformers.activations.SiLUActivation": activations.SILU,
    "torch.nn.modules.activation.SiLU": activations.SILU,
}
# Each computes down_proj(act_fn(gate_proj(x)) * up_proj(x)). An entry is the package
# under transformers.models, and the class. In any other MLP, only act_fn is patched.
GATED_MLPS = """
afmoe.AfmoeMLP aria.AriaSharedExpertsMLP axk1.AXK1MLP axk2.AXK2MLP bamba.BambaMLP
blt.BltMLP cohere.CohereMLP cohere2.Cohere2MLP cohere2_moe.Cohere2MoeMLP
cohere_compass.CohereCompassMLP csm.CsmMLP cwm.CwmMLP deepseek_v2.DeepseekV2MLP
deepseek_v3.DeepseekV3MLP deepseek_v32.DeepseekV32MLP diffllama.DiffLlamaMLP
doge.DogeMLP dots1.Dots1MLP dots3_note.Dots3NoteTextMLP emu3.Emu3MLP
ernie4_5.Ernie4_5MLP ernie4_5_moe.Ernie4_5_MoeMLP exaone4.Exaone4MLP
exaone_moe.ExaoneMoeMLP flex_olmo.FlexOlmoMLP flint.FlintMLP gemma.GemmaMLP
gemma2.Gemma2MLP gemma3.Gemma3MLP gemma4.Gemma4TextMLP
gemma4_unified.Gemma4UnifiedTextMLP glm4_moe.Glm4MoeMLP glm4_moe_lite.Glm4MoeLiteMLP
glm_moe_dsa.GlmMoeDsaMLP granite.GraniteMLP granite_swa.GraniteSWAMLP helium.HeliumMLP
hrm_text.HrmTextMLP hunyuan_v1_dense.HunYuanDenseV1MLP hunyuan_v1_moe.HunYuanMoEV1MLP
hy_v3.HYV3MLP hy_v4.HYV4MLP hyperclovax.HyperCLOVAXMLP jamba.JambaMLP
kimi_linear.KimiLinearMLP kolibri1.Kolibri1MLP kolibri1_1.Kolibri1_1MLP laguna.LagunaMLP
lara_mini.LaraMiniMLP llama.LlamaMLP longcat_flash.LongcatFlashMLP mellum.MellumMLP
mimo_v2_flash.MiMoV2FlashMLP minicpm3.MiniCPM3MLP minicpm5_moe.MiniCPM5MoeMLP
ministral.MinistralMLP ministral3.Ministral3MLP mistral.MistralMLP mistral4.Mistral4MLP
mllama.MllamaTextMLP olmo.OlmoMLP olmo2.Olmo2MLP olmo3.Olmo3MLP
olmo_hybrid.OlmoHybridMLP olmoe.OlmoeMLP qwen2.Qwen2MLP qwen2_moe.Qwen2MoeMLP
qwen3.Qwen3MLP qwen3_5.Qwen3_5MLP qwen3_5_moe.Qwen3_5MoeMLP qwen3_moe.Qwen3MoeMLP
qwen3_next.Qwen3NextMLP qwen4.Qwen4TextMLP qwen4_exp.Qwen4ExpTextMLP
qwen4_moe.Qwen4MoeTextMLP smollm3.SmolLM3MLP solar_open.SolarOpenMLP
stablelm.StableLmMLP vaultgemma.VaultGemmaMLP youtu.YoutuMLP zamba.ZambaMLP
"""
GATED_MLP_CLASSES = frozenset(
    "transformers.models.{0}.modeling_{0}.{1}".format(*entry.split("."))
    for entry in GATED_MLPS.split()
)


def patch_unfused_gelus(decoder: Decoder) -> Patches:
    """Replace GELUs that are written as many operations, without needing Numba."""
    for module in decoder.iter_replaceable_modules(UNFUSED_GELU_CLASSES):
        yield patch_attr(module, "forward", activations.compute_tanh_gelu)


def can_inline_activation(module: nn.Module) -> bool:
    """Return whether the activation `module` is known, and need not be called.

    A hook on it must run: it may clip values that the probe never reaches.
    """
    return (
        get_qualified_name(module) in ACTIVATION_COEFFICIENTS
        and has_library_forward(module)
        and not get_forward_hooks(module)
    )


def run_gated_mlp(
    mlp: Any, coefficients: activations.ActivationCoefficients, x: Tensor
) -> Any:
    """Run `mlp` on `x`, with its activation and gating fused into one kernel."""
    gated = pointwise.compute_activation(coefficients, mlp.gate_proj(x), mlp.up_proj(x))
    return mlp.down_proj(gated)


def patch_activations(decoder: Decoder) -> Patches:
    """Replace activations, and the gating around them, with the compiled kernel."""
    for mlp in decoder.iter_replaceable_modules(GATED_MLP_CLASSES):
        if can_inline_activation(mlp.act_fn):
            coefficients = ACTIVATION_COEFFICIENTS[get_qualified_name(mlp.act_fn)]
            yield patch_attr(mlp, "forward", partial(run_gated_mlp, mlp, coefficients))
    for module in decoder.iter_replaceable_modules(ACTIVATION_COEFFICIENTS):
        coefficients = ACTIVATION_COEFFICIENTS[get_qualified_name(module)]
        forward = partial(pointwise.compute_activation, coefficients)
        yield patch_attr(module, "forward", forward)
