"""The rules that order a result's documents and groups from worst to best.

The tables, the summary and the passages all use them, so they name the same worst.
"""

import math

from pplmeter.core.verdict import ROUNDING_TOLERANCE
from pplmeter.results import Comparison, DocumentResult, GroupResult, Result

MAX_REPORTED_GROUPS = 60


def compute_excess_loss(result: Result, document: DocumentResult) -> float:
    """Return the nats by which `document` exceeds average text of its length.

    The average is that of `result`. In a comparison by token, the quantity is the
    increase over the reference's loss. Unlike a mean, it is not extreme by chance for
    a short document; unlike a sum, it is not large merely because a document is long.
    """
    if document.loss is None:
        return -math.inf
    excess = document.loss - result.loss
    if document.reference_loss is not None and isinstance(result, Comparison):
        excess -= document.reference_loss - result.reference.loss
    return document.tokens_scored * excess


def rank_documents(result: Result) -> list[DocumentResult]:
    """Return the documents of `result` by descending excess loss, skipped ones last."""
    return sorted(
        result.documents or [],
        key=lambda document: -compute_excess_loss(result, document),
    )


def find_worst_document(result: Result) -> DocumentResult | None:
    """Return the first of rank_documents(), or None if the documents do not differ."""
    documents = rank_documents(result)
    if len(documents) < 2 or documents[1].loss is None:
        return None
    tolerance = ROUNDING_TOLERANCE * documents[0].tokens_scored
    return (
        documents[0] if compute_excess_loss(result, documents[0]) > tolerance else None
    )


def rank_groups(result: Result) -> list[GroupResult]:
    """Return the groups of `result` by descending ratio, or without one by loss.

    Groups whose verdict is "worse" precede the others, and skipped ones are last.
    """
    return sorted(
        result.groups or [],
        key=lambda group: (
            group.verdict != "worse",
            group.loss is None,
            -(group.ratio if group.ratio is not None else group.loss or 0),
        ),
    )
