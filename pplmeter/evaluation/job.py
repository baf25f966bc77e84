"""All that is determined about one model's run before its weights are loaded."""

from functools import cached_property

from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.data.windows import WindowPlan, choose_strides
from pplmeter.errors import PplmeterError, format_option
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.options import Options
from pplmeter.storage.manifest import RunConditions, RunIdentity


class EvaluationJob:
    """One model, its tokens of one corpus, and their windows at each stride."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        corpus: TokenizedCorpus,
        options: Options,
        window: int,
    ) -> None:
        self.checkpoint, self.corpus = checkpoint, corpus
        self.options, self.window = options, window
        # Its own tokenizer's output, if `corpus` is the reference's and they differ.
        self.own_corpus: TokenizedCorpus | None = None
        if (limit := checkpoint.max_window) is not None and window > limit:
            raise PplmeterError(
                f"{checkpoint.name}: {format_option('window', window)} exceeds the "
                f"model's limit, {limit}"
            )
        if window <= len(corpus.prefix):
            raise PplmeterError(
                f"{format_option('window', window)} must exceed the "
                f"{len(corpus.prefix)} BOS tokens"
            )
        self.check_token_ids(checkpoint.vocabulary_size)
        self.plans = [
            WindowPlan(corpus, options, window, stride)
            for stride in choose_strides(options, window)
        ]

    def check_token_ids(self, vocabulary_size: int | None) -> None:
        """Raise if the corpus has a token id of `vocabulary_size` or more."""
        maxima = [document.ids.max(initial=0) for document in self.corpus.documents]
        max_id = max(*maxima, *self.corpus.prefix, 0)
        if vocabulary_size is not None and max_id >= vocabulary_size:
            raise PplmeterError(
                f"the text has id {max_id}, but {self.checkpoint.name} predicts only "
                f"{vocabulary_size} ids: the tokenizer is another model's, or has "
                "tokens that the model was not resized for, or this is not a causal "
                "language model"
            )

    @cached_property
    def identity(self) -> RunIdentity:
        return RunIdentity(
            self.checkpoint.get_identity(),
            self.corpus.hash_tokens(),
            tuple(self.corpus.prefix),
        )

    @property
    def conditions(self) -> RunConditions:
        max_tokens = self.options.max_tokens
        return RunConditions(
            None if max_tokens else self.corpus.sha256,
            self.options.protocol,
            self.window,
            tuple(plan.stride for plan in self.plans),
            max_tokens and int(max_tokens),
        )
