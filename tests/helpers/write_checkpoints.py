"""Write the checkpoint fixtures with the real quantization tools. Run it in tests/:

    python -m helpers.write_checkpoints llm-compressor
    python -m helpers.write_checkpoints auto-round
    PYTHONPATH=../docs python -m helpers.write_checkpoints llama.cpp

llm-compressor pins its own transformers, so it needs an environment of its own.
losses.json records the loss of TOKEN_IDS under the model that it had in memory.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import Tokenizer, models

from helpers.paths import CHECKPOINT_FIXTURES

TOKEN_IDS = random.Random(0).choices(range(3, 64), k=48)
ORIGINAL = CHECKPOINT_FIXTURES / "original"


def load_original_model():
    if not ORIGINAL.exists():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=64,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=64,
            initializer_range=0.2,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(ORIGINAL)
    return transformers.AutoModelForCausalLM.from_pretrained(ORIGINAL)


def make_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0"
    )


def record_loss(name, model):
    input_ids, path = torch.tensor(TOKEN_IDS), CHECKPOINT_FIXTURES / "losses.json"
    with torch.no_grad():
        logits = model(input_ids[None]).logits[0, :-1].double()
    losses = json.loads(path.read_text()) if path.exists() else {}
    losses[name] = torch.nn.functional.cross_entropy(logits, input_ids[1:]).item()
    path.write_text(json.dumps(losses, indent=2, sort_keys=True) + "\n")


def remove_extra_files(name):
    for path in (CHECKPOINT_FIXTURES / name).iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()


def write_llm_compressor_checkpoints():
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": int4}}
    decoder = {"targets": "Linear", "ignore": ["lm_head"]}
    recipes = {
        "w4a16": GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        "w8a8": QuantizationModifier(scheme="W8A8", **decoder),
        "fp8": QuantizationModifier(scheme="FP8_DYNAMIC", **decoder),
        "fp8-kv": QuantizationModifier(scheme="FP8", kv_cache_scheme=fp8, **decoder),
    }
    generator = torch.Generator().manual_seed(1)
    input_ids = torch.randint(3, 64, (8, 32), generator=generator).tolist()
    columns = {"input_ids": input_ids, "attention_mask": [[1] * 32] * 8}
    for name, recipe in recipes.items():
        model = load_original_model()
        oneshot(
            model=model,
            processor=make_tokenizer(),
            dataset=Dataset.from_dict(columns),
            recipe=recipe,
            num_calibration_samples=8,
            max_seq_length=32,
        )
        record_loss(name, model)
        model.save_pretrained(CHECKPOINT_FIXTURES / name, save_compressed=True)
        remove_extra_files(name)


def write_auto_round_checkpoints():
    from auto_round import AutoRound

    formats = {"auto-round": "auto_round", "gptq": "auto_gptq", "awq": "auto_awq"}
    for name, export_format in formats.items():
        quantizer = AutoRound(
            load_original_model(),
            make_tokenizer(),
            bits=4,
            group_size=32,
            iters=0,
            disable_opt_rtn=True,
        )
        with TemporaryDirectory() as directory:
            quantizer.quantize_and_save(directory, format=export_format)
            source = next(Path(directory).rglob("config.json")).parent
            shutil.copytree(source, CHECKPOINT_FIXTURES / name, dirs_exist_ok=True)
        remove_extra_files(name)


def write_gguf_checkpoints():
    """K-quants need rows of 256, so only ffn_down gets one; the rest fall back."""
    from benchmarks.gguf_writer import quantize_gguf, write_gguf
    from helpers import tiny_models
    from helpers.gguf_models import train_bpe_tokenizer

    shape = {"vocab_size": 352, "intermediate_size": 256, "tie_word_embeddings": True}
    model = tiny_models.make_model(num_hidden_layers=1, **shape)
    source = write_gguf(model, train_bpe_tokenizer(), CHECKPOINT_FIXTURES / "f32.gguf")
    for quantization_type in "Q8_0", "Q4_K_M", "Q4_0":
        path = CHECKPOINT_FIXTURES / f"llama-{quantization_type}.gguf"
        quantize_gguf(source, quantization_type, path)
    source.unlink()


WRITERS = {
    "llm-compressor": write_llm_compressor_checkpoints,
    "auto-round": write_auto_round_checkpoints,
    "llama.cpp": write_gguf_checkpoints,
}

if __name__ == "__main__":
    WRITERS[sys.argv[1]]()
