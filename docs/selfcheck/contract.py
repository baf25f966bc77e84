"""The lab's 18 names: the step, the chapter and the signature of each."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]

NAMES_BY_STEP = {
    1: ("VOCAB", "PAD_ID", "SEQ", "dataset", "log_softmax"),
    2: ("NEG_INF", "naive_log_softmax"),
    3: ("token_loss",),
    4: ("cross_entropy",),
    5: ("perplexity", "uniform_perplexity"),
    6: ("shift_pairs", "shifted_loss", "unshifted_loss"),
    7: ("kept_positions", "masked_cross_entropy"),
    8: ("bits_per_token", "nats_per_token"),
}
STEP_BY_NAME = {name: step for step, names in NAMES_BY_STEP.items() for name in names}

CHAPTER_BY_STEP = {
    1: "01-logits.md",
    2: "01-logits.md",
    3: "02-loss.md",
    4: "02-loss.md",
    5: "02-loss.md",
    6: "03-shift.md",
    7: "04-padding.md",
    8: "05-bits.md",
}

SIGNATURES = {
    "dataset": "()",
    "log_softmax": "(xs)",
    "naive_log_softmax": "(xs)",
    "token_loss": "(logits, target)",
    "cross_entropy": "(rows, targets)",
    "perplexity": "(rows, targets)",
    "uniform_perplexity": "(vocab_size, length)",
    "shift_pairs": "(rows, ids)",
    "shifted_loss": "(rows, ids)",
    "unshifted_loss": "(rows, ids)",
    "kept_positions": "(targets, pad_id)",
    "masked_cross_entropy": "(rows, targets, pad_id)",
    "bits_per_token": "(loss)",
    "nats_per_token": "(bits)",
}
