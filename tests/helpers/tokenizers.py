"""Tokenizers with small fixed vocabularies."""

import transformers


def make_sentencepiece_tokenizer():
    """Return a tokenizer with a prefix space and byte fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))]
    pieces += ["▁", "t", "h", "e", "한", "th", "the", "▁▁", "▁▁▁▁"]
    merges = [("t", "h"), ("th", "e"), ("▁", "▁"), ("▁▁", "▁▁")]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges)
