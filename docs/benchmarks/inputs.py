"""The models and texts that the benchmarks run on."""

import os
import random
from pathlib import Path

import torch
import transformers

import pplmeter
from pplmeter.data.corpus import Corpus

DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLLM2_INSTRUCT = f"{SMOLLM2}-Instruct"

type Model = transformers.PreTrainedModel
type Tokenizer = transformers.PreTrainedTokenizerBase
type Chat = list[dict[str, str]]


def get_data_path(file_name: str) -> Path:
    return Path(os.environ["LOSSBOOK_DATA"], file_name)


def get_wikitext_spec() -> str:
    """Return the value of --data that selects the local copy of WikiText-2."""
    return f"wikitext2:{get_data_path('wiki.test.raw')}"


def read_wikitext() -> Corpus:
    return pplmeter.read(get_wikitext_spec())


def read_passage(tokenizer: Tokenizer, token_count: int) -> str:
    """Return about `token_count` tokens of text from the middle of WikiText-2."""
    text = "\n\n".join(map(str, read_wikitext().rows[2000:]))[: token_count * 8]
    token_ids = tokenizer(text, verbose=False)["input_ids"]
    return str(tokenizer.decode(token_ids[:token_count]))


def make_chats(chat_count: int) -> list[Chat]:
    """Return `chat_count` questions and answers, each 5 to 40 words of WikiText-2."""
    words = " ".join(map(str, read_wikitext().rows)).split()
    rng = random.Random(0)

    def make_message(role: str) -> dict[str, str]:
        start = rng.randrange(len(words) - 40)
        content = " ".join(words[start : start + rng.randint(5, 40)])
        return {"role": role, "content": content}

    return [
        [make_message("user"), make_message("assistant")] for _ in range(chat_count)
    ]


def write_text_file(directory: Path, megabytes: int) -> Path:
    """Write copies of WikiText-2 to a file of about `megabytes` in `directory`."""
    text = get_data_path("wiki.test.raw").read_bytes()
    path = directory / f"{megabytes}.txt"
    path.write_bytes(text * round(megabytes * 1e6 / len(text)))
    return path


def save_tiny_model(
    directory: str | Path,
    model_type: str,
    vocab_size: int,
    hidden_size: int,
    tokenizer_name: str = GPT2,
) -> Tokenizer:
    """Save a random two-layer model, whose decoder takes negligible time.

    Returns:
        The tokenizer of the model `tokenizer_name`, which `directory` also receives.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=hidden_size // 2,
        max_position_embeddings=8192,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(directory)
    return tokenizer
