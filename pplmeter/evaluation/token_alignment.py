"""Give a GGUF the tokens of its original, where the two tokenizers nearly agree.

A GGUF stores its vocabulary, but only the name of its pre-tokenizer. So it may split a
few words differently from the original: SmolLM2's does, at one token in ten thousand of
WikiText-2. That should not cost a comparison its KL and its gates.
"""

import numpy as np

from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.models.checkpoint import Checkpoint

MAX_CHANGED_FRACTION = (
    0.005  # of the tokens; more is another tokenizer, or a broken one
)
SHARED_TOKENS_CAVEAT = (
    "it was given the reference's tokens; its own tokenizer splits a few words "
    "differently, and `tokenizer_ratio` is what that costs"
)


def choose_corpus(
    checkpoint: Checkpoint, corpus: TokenizedCorpus, reference: EvaluationJob
) -> TokenizedCorpus:
    """Return the tokens to give `checkpoint`: its own `corpus`, or `reference`'s."""
    corpora = corpus, reference.corpus
    is_rebuilt = (
        checkpoint.has_rebuilt_tokenizer or reference.checkpoint.has_rebuilt_tokenizer
    )
    is_alignable = corpus.prefix == reference.corpus.prefix and len(
        corpus.documents
    ) == len(reference.corpus.documents)
    if corpus is reference.corpus or not (is_rebuilt and is_alignable):
        return corpus
    # A converter omits the tokens that the embedding has no row for.
    smaller, larger = sorted((item.tokenizer.get_vocab() for item in corpora), key=len)
    if not smaller.items() <= larger.items():
        return corpus
    token_ids = [
        np.concatenate([document.ids for document in item.documents])
        for item in corpora
    ]
    size = max(larger.values()) + 1
    counts, reference_counts = (np.bincount(ids, minlength=size) for ids in token_ids)
    changed_count = np.abs(counts - reference_counts).sum() / 2
    if changed_count > MAX_CHANGED_FRACTION * reference_counts.sum():
        return corpus
    return reference.corpus
