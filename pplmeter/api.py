"""score(), compare() and load(): arguments in, result rows out."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

from pplmeter.data.corpus import Corpus, to_corpus
from pplmeter.data.loading import read
from pplmeter.errors import PplmeterError
from pplmeter.evaluation.compare import Candidate, compare_models
from pplmeter.evaluation.context import EvaluationContext
from pplmeter.evaluation.distributed import DistributedContext
from pplmeter.evaluation.score import score_model
from pplmeter.evaluation.signals import unwind_on_termination
from pplmeter.metrics.gates import apply_gates
from pplmeter.models.locking import MODEL_LOCK
from pplmeter.options import EvaluationKwargs, Gates, Options, PathLike
from pplmeter.results import Comparison, Failure, Result, ResultList, ResultRow
from pplmeter.storage.atomic_write import write_atomically
from pplmeter.storage.limits import read_limits
from pplmeter.storage.output_directory import load_results
lazy from pplmeter.report.html import render_page

TextInput = str | Iterable[str] | Iterable[Sequence[Mapping[str, Any]]] | Corpus | None


@overload
def score(
    model: Any,
    text: TextInput = None,
    tokenizer: Any = None,
    window: int | None = None,
    stride: int | None = None,
    **options: Unpack[EvaluationKwargs],
) -> Result: ...


@overload
def score(
    model: Any,
    text: TextInput | Sequence[Corpus] = None,
    tokenizer: Any = None,
    window: int | None = None,
    stride: int | Sequence[int] | None = None,
    **options: Unpack[EvaluationKwargs],
) -> list[Result]: ...


def score(
    model: Any,
    text: TextInput | Sequence[Corpus] = None,
    tokenizer: Any = None,
    window: int | None = None,
    stride: int | Sequence[int] | None = None,
    **options: Unpack[EvaluationKwargs],
) -> Result | list[Result]:
    """Measure the perplexity of a model on a text.

    Args:
        model: A Hub id, a directory, a GGUF file, or a loaded transformers model.
        text: A string, strings, chats, what read() returns, or a list of those
            corpora. None means WikiText-2.
        tokenizer: A tokenizer or its name. None means the model's own.
        window: Tokens in a window. None means the protocol's default.
        stride: Tokens between windows, or a list of strides.
        **options: The keywords of EvaluationKwargs.

    Returns:
        A Result, or a list of them if `stride` or `text` is a list of several.
    """
    results: list[Result] = evaluate_corpora(
        partial(score_model, model, tokenizer),
        text,
        Options(window=window, stride=stride, **options),
    )
    is_list = isinstance(stride, Sequence) or is_corpus_list(text)
    return results if is_list else results[0]


def compare(
    reference: Any,
    candidates: Any,
    text: TextInput | Sequence[Corpus] = None,
    tokenizer: Any = None,
    window: int | None = None,
    stride: int | Sequence[int] | None = None,
    max_ratio: float | None = None,
    *,
    max_kl: float | None = None,
    min_top1: float | None = None,
    **options: Unpack[EvaluationKwargs],
) -> list[Comparison]:
    """Compare candidates with a reference model.

    Args:
        reference: A model, as in score().
        candidates: One candidate, a list, or a mapping from labels to candidates.
            Each is a model, or a function that is called to create one when needed.
        text, window, stride, **options: As in score().
        tokenizer: One for all models, or a list that starts with the reference's.
        max_ratio: The gate on the ratio of perplexities.
        max_kl: The gate on the mean KL divergence, in nats.
        min_top1: The gate on the top-1 agreement, from 0 to 1.

    Returns:
        A Comparison for each text, candidate and stride, in that order.

    Raises:
        PplmeterError: If a candidate fails. The others are measured first, and the
            error's `rows` holds them all.
    """
    run_options = Options(window=window, stride=stride, **options)
    gates = Gates(max_ratio, max_kl, min_top1)
    if isinstance(candidates, Mapping):
        labeled = [(str(label), model) for label, model in candidates.items()]
    else:
        labeled = [("", model) for model in broadcast_to_list(candidates, 1)]
    if not labeled:
        raise PplmeterError(f"`candidates` must hold a model; got {candidates!r}")
    tokenizers = broadcast_to_list(tokenizer, 1 + len(labeled))
    if len(tokenizers) != 1 + len(labeled):
        raise PplmeterError(
            f"`tokenizer` must be one tokenizer or a list of {1 + len(labeled)} (the "
            f"reference's, then each candidate's); got a list of {len(tokenizers)}"
        )
    candidate_list = [
        Candidate(label, model, own_tokenizer)
        for (label, model), own_tokenizer in zip(labeled, tokenizers[1:], strict=True)
    ]
    evaluate = partial(compare_models, reference, tokenizers[0], candidate_list, gates)
    return evaluate_corpora(evaluate, text, run_options)


def load(
    folder: PathLike,
    *,
    max_ratio: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
) -> list[ResultRow]:
    """Return every row stored in the output directory `folder`. No model is needed.

    All comparisons are held to one set of gates: `max_ratio`, `max_kl` and `min_top1`
    if any is given, and otherwise those that the directory was last given.
    """
    given_gates = Gates(max_ratio, max_kl, min_top1)
    root = Path(folder).expanduser()
    rows = load_results(root)
    gates = given_gates if given_gates.limits else read_limits(root, rows)
    for index, row in enumerate(rows):
        if isinstance(row, Comparison) and gates.limits:
            judged = apply_gates(row, gates)
            # The stored wording stays if the outcomes do.
            if get_gate_outcomes(judged) != get_gate_outcomes(row):
                rows[index] = judged
    return ResultList(rows)


def get_gate_outcomes(row: Comparison) -> list[tuple[str, float, str]]:
    return [(gate.gate, gate.limit, gate.outcome) for gate in row.gates]


def broadcast_to_list(value: Any, length: int) -> list[Any]:
    """Return `value` if it is a list or tuple, and else `length` copies of it."""
    return list(value) if isinstance(value, list | tuple) else [value] * length


def is_corpus_list(text: object) -> bool:
    """Return whether `text` is a non-empty list of what read() returns."""
    items = text if isinstance(text, list | tuple) else []
    return bool(items) and all(isinstance(item, Corpus) for item in items)


def evaluate_corpora(
    evaluate: Callable[[EvaluationContext], Generator[ResultRow]],
    text: Any,
    options: Options,
) -> ResultList[Any]:
    """Collect the rows that `evaluate` yields for each corpus of `text`.

    Any exception that ends the run carries the rows so far in its `rows`.
    """
    if is_corpus_list(text):
        corpora = list(text)
    else:
        corpora = [read() if text is None else to_corpus(text)]
    if options.max_tokens is None:
        for corpus in corpora:
            corpus.check_size_limit()
    rows: ResultList[ResultRow] = ResultList()
    distributed = DistributedContext(options.distributed)
    write_page = partial(write_html_report, rows, options.html)
    try:
        try:
            # A candidate's factory may copy a model that another thread has patched.
            with unwind_on_termination(), MODEL_LOCK:
                for corpus in corpora:
                    context = EvaluationContext(
                        corpus, options, distributed, len(corpora) > 1
                    )
                    with closing(evaluate(context)) as new_rows:
                        for row in new_rows:
                            rows.append(row)
        except BaseException:
            if rows and distributed.is_main_process:
                write_page()
            raise
        distributed.run_on_main_process(write_page)  # no process exits before this
        check_no_failures(rows)
    except BaseException as error:
        vars(error)["rows"] = rows
        raise
    return rows


def check_no_failures(rows: Sequence[ResultRow]) -> None:
    """Raise a PplmeterError with each distinct error among `rows`, if there is any."""
    if errors := [row.error for row in rows if isinstance(row, Failure)]:
        raise PplmeterError("; ".join(dict.fromkeys(errors)))


def write_html_report(rows: Sequence[ResultRow], path: PathLike | None) -> None:
    """Write the page for `rows` to `path`, unless `path` is None."""
    if path is not None:
        page = render_page(rows).encode(errors="replace")
        write_atomically(Path(path).expanduser(), page)
