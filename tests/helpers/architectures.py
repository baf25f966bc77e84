"""Config overrides for a tiny model of each architecture."""

FAMILIES = {
    **dict.fromkeys(
        """biogpt bloom codegen cohere cohere2 ctrl deepseek_v3 exaone4 falcon
        falcon_mamba gemma gemma3_text glm4 gpt2 gpt_bigcode gpt_neox gpt_neox_japanese
        gpt_oss gptj jamba lfm2 llama llama4_text mamba mistral mpt olmo2 opt phi phi3
        qwen2 qwen2_moe qwen3 qwen3_moe recurrent_gemma rwkv stablelm starcoder2
        xglm""".split(),
        {},
    ),
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 8},
    "granite": {"logits_scaling": 4.0},
    "falcon_h1": {"lm_head_multiplier": 0.5, "mamba_d_ssm": 32, "mamba_n_heads": 4}
    | {"mamba_d_state": 8, "mamba_chunk_size": 16},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "bert": {"is_decoder": True},
    "roberta": {"is_decoder": True},
    "prophetnet": {"is_decoder": True, "is_encoder_decoder": False}
    | {"num_decoder_layers": 2, "num_decoder_attention_heads": 4},
}
