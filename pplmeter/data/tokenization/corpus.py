"""Tokenization of a corpus, for one tokenizer and one protocol."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.data import limits
from pplmeter.data.corpus import Corpus
from pplmeter.data.documents import Document, build_documents
from pplmeter.data.tokenization.chat_renderer import ChatTemplateRenderer
from pplmeter.data.tokenization.document import (
    TokenizedDocument,
    iter_tokenized_documents,
)
from pplmeter.data.tokenization.encoder import OVERLAP_BYTES, Encoder, Tokenizer
from pplmeter.data.tokenization.prefix_tokens import (
    Prefix,
    get_bos_prefix,
    get_start_token,
)
from pplmeter.data.tokenization.text_counts import TextCounts, compute_text_counts
from pplmeter.errors import PplmeterError, format_option
from pplmeter.hashing import hash_buffers
from pplmeter.options import SLIDING_PROTOCOLS, Options


@dataclass(frozen=True)
class TokenizedCorpus:
    """Documents of token ids. A negative position is in `prefix`, and has no bytes."""

    name: str
    encoder: Encoder
    prefix: Prefix  # the special tokens that precede each document
    documents: list[TokenizedDocument]
    max_tokens: int | None = None  # the documents are truncated to this many in total

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.tokenizer

    @cached_property
    def sha256(self) -> str:
        return hash_buffers(tokenized.document.data for tokenized in self.documents)

    def hash_tokens(self) -> str:
        """Return the SHA-256 of the int32 ids, followed by any loss masks."""
        ids = [tokenized.ids for tokenized in self.documents]
        masks = [tokenized.loss_mask for tokenized in self.documents]
        return hash_buffers([*ids, *(mask for mask in masks if mask is not None)])

    def get_byte_ranges(
        self, document_indices: Array, positions: Array
    ) -> tuple[Array, Array]:
        """Return the start and stop byte of each token within its document.

        `document_indices`, `positions` and both results have shape (token_count,).
        """
        offsets = [tokenized.byte_offsets for tokenized in self.documents]
        document_starts = np.cumsum([0, *map(len, offsets)])
        all_offsets = np.concatenate(offsets)
        indices = document_starts[document_indices] + np.maximum(positions, 0)
        return all_offsets[indices], all_offsets[indices + (positions >= 0)]

    def count_text(self, document_indices: Array, positions: Array) -> TextCounts:
        """Count the text that the given tokens cover.

        `document_indices` and `positions` have shape (token_count,), and are sorted.
        """
        indices, positions = document_indices[positions >= 0], positions[positions >= 0]
        follows_gap = np.diff(positions, prepend=-2) != 1
        first_rows = np.flatnonzero(follows_gap | (np.diff(indices, prepend=-1) != 0))
        starts = positions[first_rows]
        stops = starts + np.diff(first_rows, append=len(positions))
        runs = np.stack([indices[first_rows], starts, stops], axis=1).tolist()
        ranges = [(self.documents[index], start, stop) for index, start, stop in runs]
        return compute_text_counts(self.encoder, ranges)


def tokenize_corpus(
    corpus: Corpus, tokenizer: Tokenizer, options: Options, window: int | None = None
) -> TokenizedCorpus:
    """Read and tokenize as much of `corpus` as `options` require.

    `window` is the window length, which sets the size of a corpus with `max_windows`.
    """
    max_tokens = options.max_tokens and int(options.max_tokens)
    if corpus.max_windows:  # GPTQ counts the BOS among the tokens of those windows
        prefix = get_bos_prefix(tokenizer, options) if options.bos != "never" else ()
        window = int(window or options.window or 2048)
        corpus_tokens = corpus.max_windows * window - len(prefix)
        max_tokens = min(max_tokens or corpus_tokens, corpus_tokens)
    character_count = max(limits.HEAD_CHARACTERS, 16 * (max_tokens or 0))
    while True:
        head, is_complete = corpus, True
        if max_tokens and corpus.source:
            rows, is_complete = corpus.read_head(character_count)
            head = replace(corpus, head=rows, source=None)
        documents = build_documents(head, options.protocol_config, options.per_document)
        result = tokenize_documents(
            corpus.name, documents, tokenizer, options, max_tokens
        )
        token_count = sum(len(tokenized.ids) for tokenized in result.documents)
        # Tokens near the point where reading stopped may differ from the full text's.
        last = result.documents[-1]
        margin = len(last.document.data) - last.byte_offsets[-1]
        is_stable = len(result.documents) < len(documents) or margin > OVERLAP_BYTES
        if is_complete or (token_count == max_tokens and is_stable):
            return result
        character_count *= 2


def tokenize_documents(
    name: str,
    documents: list[Document],
    tokenizer: Tokenizer,
    options: Options,
    max_tokens: int | None,
    renderer: ChatTemplateRenderer | None = None,
) -> TokenizedCorpus:
    """Tokenize the `documents` of the corpus `name`, up to `max_tokens` in total.

    Chats are rendered by `renderer`, or else by the chat template of `tokenizer`.
    """
    protocol = options.protocol_config
    has_spans = any(document.spans is not None for document in documents)
    if has_spans and options.protocol not in SLIDING_PROTOCOLS:
        raise PplmeterError(
            f"{format_option('protocol', options.protocol)} cannot leave a prompt "
            f"unscored; chats and {format_option('prompt_column')} need the protocol "
            f"{' or '.join(SLIDING_PROTOCOLS)}"
        )
    encoder = Encoder(tokenizer, protocol.parses_special_tokens)
    bos_prefix = get_bos_prefix(tokenizer, options)
    prefix = () if options.bos == "never" else bos_prefix
    literal_prefix = prefix if protocol.merges_bos else ()
    rendered: Iterable[Document] = documents
    if first_chat := next((document for document in documents if document.chat), None):
        renderer = renderer or ChatTemplateRenderer(tokenizer)
        rendered = map(
            renderer.render_document, documents, range(len(documents)), strict=True
        )
        # As in an inference server, the template decides whether a chat has a BOS.
        literal_prefix = bos_prefix
        sample = renderer.render_document(first_chat, documents.index(first_chat))
        first_ids = encoder.encode_text(sample.data.decode())[: len(bos_prefix)]
        if options.bos == "auto" and tuple(first_ids) != bos_prefix:
            prefix = ()
    untruncated = iter_tokenized_documents(
        encoder, rendered, max_tokens and max_tokens + len(literal_prefix)
    )
    stripped = (
        strip_literal_prefix(tokenized, literal_prefix, protocol.has_start_token)
        for tokenized in untruncated
    )
    results = list(truncate_documents(stripped, max_tokens))
    if first_chat and not any(tokenized.document.spans for tokenized in results):
        raise PplmeterError(f"{name}: no chat has an assistant turn to score")
    prefix = get_start_token(tokenizer, options) + prefix
    return TokenizedCorpus(name, encoder, prefix, results, max_tokens)


def strip_literal_prefix(
    tokenized: TokenizedDocument, prefix: Prefix, counts_prefix_bytes: bool
) -> TokenizedDocument:
    """Remove `prefix` from `tokenized` if the text itself starts with those tokens.

    With `counts_prefix_bytes`, as in lm-eval, its bytes go to the next token.
    """
    if prefix and tuple(tokenized.ids[: len(prefix)].tolist()) == prefix:
        tokenized = tokenized.slice_tokens(len(prefix), len(tokenized.ids))
        if counts_prefix_bytes:
            tokenized.byte_offsets[0] = 0
    return tokenized


def truncate_documents(
    documents: Iterable[TokenizedDocument], max_tokens: int | None
) -> Iterator[TokenizedDocument]:
    """Yield `documents` until they have `max_tokens` tokens in total."""
    token_count = 0
    for tokenized in documents:
        if max_tokens is not None and token_count + len(tokenized.ids) >= max_tokens:
            yield tokenized.slice_tokens(0, max_tokens - token_count)
            return
        token_count += len(tokenized.ids)
        yield tokenized


def tokenize_like(
    reference: TokenizedCorpus, corpus: Corpus, tokenizer: Tokenizer, options: Options
) -> TokenizedCorpus:
    """Tokenize the part of `corpus` that `reference` covers with another `tokenizer`.

    Returns `reference` itself if the vocabulary and the tokens are identical. Equal
    vocabulary sizes do not suffice: two swapped ids would make the KL meaningless.
    """
    reference_tokenizer, max_tokens = reference.tokenizer, reference.max_tokens
    if reference_tokenizer is tokenizer:
        return reference
    documents = [tokenized.document for tokenized in reference.documents]
    has_chats, renderer = any(document.chat for document in documents), None
    if not has_chats and are_equivalent(reference_tokenizer, tokenizer, options):
        return reference
    has_same_vocabulary = reference_tokenizer.get_vocab() == tokenizer.get_vocab()
    if has_chats and has_same_vocabulary and not tokenizer.chat_template:
        renderer = ChatTemplateRenderer(reference_tokenizer)  # a converter dropped it
    if has_same_vocabulary or not max_tokens:
        result = tokenize_documents(
            corpus.name, documents, tokenizer, options, max_tokens, renderer
        )
        if (
            has_same_vocabulary
            and result.prefix == reference.prefix
            and result.hash_tokens() == reference.hash_tokens()
        ):
            return reference
        if not max_tokens:
            return result
    # The tokenizers differ, so match the amount of text, not the number of tokens.
    documents[-1] = get_covered_document(reference.documents[-1])
    return tokenize_documents(
        corpus.name, documents, tokenizer, options, None, renderer
    )


def are_equivalent(left: Tokenizer, right: Tokenizer, options: Options) -> bool:
    """Return whether `left` and `right` have equal definitions and equal prefixes."""
    return (
        all(getattr(tokenizer, "is_fast", False) for tokenizer in (left, right))
        and left.backend_tokenizer.to_str() == right.backend_tokenizer.to_str()
        and get_bos_prefix(left, options) == get_bos_prefix(right, options)
        and get_start_token(left, options) == get_start_token(right, options)
    )


def get_covered_document(tokenized: TokenizedDocument) -> Document:
    """Return the document of `tokenized`, up to the last character that it covers."""
    data, original = tokenized.document.data, tokenized.document.original
    covered = data[: tokenized.byte_offsets[-1]].decode(errors="ignore").encode()
    if original is not None:
        original = original[: len(original) * len(covered) // len(data)]
    return tokenized.document._replace(data=covered, original=original)
