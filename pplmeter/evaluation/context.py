"""The inputs of a run on one corpus."""

from dataclasses import dataclass

from pplmeter.data.corpus import Corpus
from pplmeter.evaluation.distributed import DistributedContext
from pplmeter.options import Options


@dataclass(frozen=True)
class EvaluationContext:
    corpus: Corpus
    options: Options
    distributed: DistributedContext
    has_several_corpora: bool  # each then gets a subdirectory of `out`
