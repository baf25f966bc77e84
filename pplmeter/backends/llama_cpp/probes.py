"""Check that hidden states times the output matrix are the server's own logits.

Some architectures then add a bias, scale the logits or cap them. The header does not
say which: logit_scale multiplies in Command R and divides in Granite. So each reading
of the header is compared with the probabilities that /completion reports.
"""

import math
from itertools import product
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from pplmeter.backends.llama_cpp.hidden_states import request_hidden_states
from pplmeter.backends.llama_cpp.lm_head import GgufLMHead, LogitTransform
from pplmeter.backends.llama_cpp.server import LlamaServer
from pplmeter.compat.gguf import parse_array
from pplmeter.models.loaders.gguf.reader import GgufFile

PROBE_COUNT, TOP_TOKEN_COUNT = 4, 256
MIN_LOG_PROBABILITY = -80.0  # near this, a float32 probability underflows
# What llama.cpp uses where a header has no such key.
DEFAULT_SOFT_CAP, MINICPM_BASE_SIZE = 30.0, 256
# In standard deviations of the rounding in llama.cpp's own head, which its CUDA kernels
# for Q4_0 and Q5_0 amplify about threefold.
MAX_DEVIATIONS = 5
TIE_RATIO = 1.25  # errors within this ratio do not distinguish two transforms
SINGLE_VALUE_DIVISOR = 3  # one value varies more than a deviation over many
MIN_DEVIATION = 1e-3  # in nats; the server sums its softmax in float32
MAX_CAUSAL_DIFFERENCE = 0.02  # relative


class Probe(NamedTuple):
    """The server's prediction after a one-token prompt, and what should match it."""

    products: Tensor  # untransformed logits, (vocabulary_size,)
    top_ids: Tensor  # (top_count,)
    top_log_probabilities: Tensor  # (top_count,)
    deviation: float  # of a product, from the rounding of the hidden state


class ProbeResidual(NamedTuple):
    nats: float  # between the rebuilt log-probabilities and the server's
    limit: float  # the most that rounding explains
    kl: float  # from the server's distribution, over its top tokens


def list_probe_ids(vocabulary_size: int) -> list[int]:
    """Return token ids from the frequent half of a vocabulary of `vocabulary_size`."""
    return [vocabulary_size // 2**power for power in range(1, PROBE_COUNT + 1)]


def check_causality(server: LlamaServer, vocabulary_size: int) -> None:
    """Raise if a hidden state of `server` depends on a later token."""
    first_id, *later_ids = list_probe_ids(vocabulary_size)
    state, other_state = (
        request_hidden_states(server, [first_id, later_id, later_id], [0])
        for later_id in later_ids[:2]
    )
    if (state - other_state).norm() > MAX_CAUSAL_DIFFERENCE * state.norm():
        raise ValueError("it is not a causal language model: it sees later tokens")


def fit_logit_transform(
    server: LlamaServer, file: GgufFile, lm_head: GgufLMHead
) -> tuple[LogitTransform, float]:
    """Return the transform with which `lm_head` reproduces `server`, or raise.

    The second result is the mean KL divergence that remains on the probes.
    """
    probes = collect_probes(server, file, lm_head)
    bias = None if lm_head.bias is None else lm_head.bias.cpu()
    errors = {
        transform: [measure_error(probe, transform, bias) for probe in probes]
        for transform in list_transforms(file, lm_head)
    }
    # Ranked in nats: relative to the rounding, a larger scale would have an advantage.
    totals = {key: sum(error.nats for error in errors[key]) for key in errors}
    threshold = TIE_RATIO * min(totals.values()) + MIN_DEVIATION
    transform = next(key for key, total in totals.items() if not total > threshold)
    if not all(error.nats <= error.limit for error in errors[transform]):
        raise ValueError(
            f"its hidden states times {lm_head.matrix.name} do not reproduce "
            "llama-server's probabilities (the error is "
            f"{totals[transform] / len(probes):.2g} nats), so it has a step that "
            "pplmeter does not know"
        )
    return transform, sum(error.kl for error in errors[transform]) / len(probes)


def list_transforms(file: GgufFile, lm_head: GgufLMHead) -> list[LogitTransform]:
    """List what the header of `file` may mean, the most literal reading first."""
    scales = [1.0]
    if scale := file.get_hyperparameter("logit_scale"):
        scales = [scale, 1 / scale, 1.0]
    if file.architecture.startswith("minicpm"):
        default_scale = MINICPM_BASE_SIZE / lm_head.hidden_size
        scales += [default_scale, 1 / default_scale]
    if matrix_scale := file.tensors_by_name.get("output.scale"):
        scales = [float(matrix_scale.data.flat[0]) * scale for scale in scales] + scales
    soft_caps = [file.get_hyperparameter("final_logit_softcapping"), None]
    combinations = product(
        [lm_head.bias is not None, False], scales, [*soft_caps, DEFAULT_SOFT_CAP]
    )
    return [LogitTransform(*values) for values in dict.fromkeys(combinations)]


def collect_probes(
    server: LlamaServer, file: GgufFile, lm_head: GgufLMHead
) -> list[Probe]:
    """Query `server` on one-token prompts, for which both requests run one kernel."""
    probe_ids, probes = list_probe_ids(lm_head.vocabulary_size), []
    states = torch.cat([request_hidden_states(server, [i], [0]) for i in probe_ids])
    if states.shape[1] != lm_head.hidden_size:
        raise ValueError(
            f"llama-server returns {states.shape[1]} values for a token, but "
            f"{lm_head.matrix.name} takes {lm_head.hidden_size}"
        )
    if not states.isfinite().all():
        raise ValueError("its hidden states are not finite; check the weights")
    tiles = lm_head.iter_product_tiles(states, lm_head.tile_columns)
    all_products = torch.cat([tile.cpu() for _, tile in tiles], dim=1)
    printable_id = find_printable_token(file)
    for token_id, state, products in zip(probe_ids, states, all_products, strict=True):
        top_tokens = request_top_tokens(server, token_id, printable_id)
        variances = estimate_rounding_variances(state, lm_head.matrix.tensor_type)
        rows = lm_head.dequantize_rows(list(top_tokens))
        deviation = (rows.square() * variances).sum(1).mean().sqrt().item()
        top_ids = torch.tensor(list(top_tokens), device="cpu")
        log_probabilities = products.new_tensor(list(top_tokens.values()))
        probes.append(Probe(products, top_ids, log_probabilities, deviation))
    return probes


def find_printable_token(file: GgufFile) -> int:
    """Return an id to generate: a partial character would get no probabilities."""
    tokens = file.get_value("tokenizer.ggml.tokens", [])
    tokens = parse_array(tokens) if isinstance(tokens, bytes) else tokens
    ids = (i for i, token in enumerate(tokens) if token.isascii() and token.isalnum())
    return next(ids, 0)


def request_top_tokens(
    server: LlamaServer, token_id: int, generated_id: int
) -> dict[int, float]:
    """Return the log-probabilities of the most likely ids after `token_id`.

    They precede sampling, so forcing `generated_id` does not change them.
    """
    body = {
        "prompt": [token_id],
        "n_predict": 1,
        "n_probs": TOP_TOKEN_COUNT,
        "post_sampling_probs": False,
        "cache_prompt": False,
        "temperature": 0,
        "logit_bias": [[generated_id, 1e6]],
    }
    predictions = server.post_json("/completion", body).get("completion_probabilities")
    top_tokens = {
        entry["id"]: entry["logprob"]
        for entry in (predictions[0]["top_logprobs"] if predictions else [])
        if (entry["logprob"] or 0) > MIN_LOG_PROBABILITY
    }
    if not top_tokens or None in top_tokens.values():
        raise ValueError("llama-server reports no finite probabilities for it")
    return top_tokens


def estimate_rounding_variances(
    state: Tensor, tensor_type: gguf.GGMLQuantizationType
) -> Tensor:
    """Return the variance that llama.cpp's head adds to `state`; both (hidden_size,).

    For a quantized matrix it rounds each block of the state to 8 bits. For a float
    matrix it rounds each value, at worst to bfloat16.
    """
    block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
    steps = state.abs().view(-1, block_size).amax(1) / 127
    return steps.repeat_interleave(block_size).square() / 12


def measure_error(
    probe: Probe, transform: LogitTransform, bias: Tensor | None
) -> ProbeResidual:
    """Compare `transform` with `probe`. `bias` has shape (vocabulary_size,)."""
    logits = transform.apply(probe.products.double(), bias)
    log_probabilities = logits.log_softmax(0)
    differences = log_probabilities[probe.top_ids] - probe.top_log_probabilities
    # An id that the server ranks lower must not be more likely here, as if suppressed.
    unlisted = log_probabilities.index_fill(0, probe.top_ids, -math.inf)
    excess = (unlisted.max() - probe.top_log_probabilities.min()).clamp(min=0)
    shift = differences.mean().abs()  # the error of the normalizer
    single_error = torch.maximum(shift, excess) / SINGLE_VALUE_DIVISOR
    error = torch.maximum(differences.std(correction=0), single_error).item()
    gain = abs(transform.scale)
    if transform.soft_cap:  # a saturated cap also flattens the rounding
        slopes = 1 - (logits[probe.top_ids] / transform.soft_cap).square()
        gain *= slopes.square().mean().sqrt().item()
    limit = MAX_DEVIATIONS * (gain * probe.deviation + MIN_DEVIATION)
    p = probe.top_log_probabilities.double().log_softmax(0)
    q = log_probabilities[probe.top_ids].log_softmax(0)
    return ProbeResidual(error, limit, max((p.exp() * (p - q)).sum().item(), 0.0))
