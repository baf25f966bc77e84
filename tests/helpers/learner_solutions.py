"""Versions of loss.py as learners write them."""

from selfcheck.contract import SIGNATURES

# Meets the contract with the formulas as printed, and no input validation.
TEXTBOOK_SOLUTION = """\
import math
from math import exp, log, log2, prod
VOCAB, PAD_ID = 12, 11
SEQ = [1, 5, 2, 7, 0, 9, 4, 4, 8, 3, 10, 6, 2] + [PAD_ID] * 3
NEG_INF = float("-inf")
def dataset():
    rows = [[0.1 * (i % 3) for i in range(VOCAB)] for _ in SEQ]
    for t, token in enumerate(SEQ[1:]):
        rows[t][token] = 7.0 if token == PAD_ID else 2.0 + t % 2
    return rows, SEQ[:]
def softmax(xs):
    weights = [exp(x - max(xs)) for x in xs]
    return [w / sum(weights) for w in weights]
def log_softmax(xs):
    maximum = max(xs)
    total = sum(exp(x - maximum) for x in xs)
    return [x - (maximum + log(total)) for x in xs]
def naive_log_softmax(xs): return [log(p) if p else NEG_INF for p in softmax(xs)]
def token_loss(logits, target): return -log_softmax(logits)[target]
def token_losses(rows, targets):
    return [token_loss(r, t) for r, t in zip(rows, targets)]
def mean(values): return sum(values) / len(values) if values else 0
def cross_entropy(rows, targets): return mean(token_losses(rows, targets))
def perplexity(rows, targets): return exp(cross_entropy(rows, targets))
def uniform_perplexity(vocab_size, length):
    return perplexity([[1.0] * vocab_size] * length, [0] * length)
def shift_pairs(rows, ids): return rows[:-1], ids[1:]
def shifted_loss(rows, ids): return cross_entropy(*shift_pairs(rows, ids))
def unshifted_loss(rows, ids): return cross_entropy(rows, ids)
def kept_positions(targets, pad_id):
    return [i for i, t in enumerate(targets) if t != pad_id]
def masked_losses(rows, targets, pad_id):
    return [token_loss(rows[i], targets[i]) for i in kept_positions(targets, pad_id)]
def masked_cross_entropy(rows, targets, pad_id):
    return mean(masked_losses(rows, targets, pad_id))
def bits_per_token(loss): return loss / log(2)
def nats_per_token(bits): return bits * log(2)
"""
# The line number of the first line that is appended to TEXTBOOK_SOLUTION.
APPENDED_LINE_NUMBER = TEXTBOOK_SOLUTION.count("\n") + 1


def define_function(name, expression):
    """Return the source of the lab's function `name`, returning `expression`."""
    return f"def {name}{SIGNATURES[name]}: return {expression}\n"
