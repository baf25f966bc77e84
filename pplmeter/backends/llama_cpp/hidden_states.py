"""Read the final hidden states of a prompt from llama-server's /embedding."""

import json
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pplmeter.backends.llama_cpp.server import LlamaServer, ServerError

INNERMOST_ARRAY = re.compile(rb"\[[^\[\]{]*\]")


def request_hidden_states(
    server: LlamaServer, token_ids: list[int], positions: Sequence[int]
) -> Tensor:
    """Return the states at `positions` of `token_ids`: (positions, hidden_size).

    The response has a row of decimal numbers for every token, which as Python floats
    would take gigabytes. So only the requested rows are parsed, one at a time.
    """
    body = {"content": token_ids, "embd_normalize": -1}
    content = server.post_raw("/embedding", body)
    spans = [match.span() for match in INNERMOST_ARRAY.finditer(content)]
    if len(spans) != len(token_ids):  # as after pooling, or with a cached prefix
        raise ServerError(
            f"llama-server returned {len(spans)} hidden states for {len(token_ids)} "
            "tokens"
        )
    rows = [  # a NaN or an infinity arrives as null, which NumPy converts to NaN
        np.array(json.loads(content[slice(*spans[position])]), np.float32)
        for position in positions
    ]
    if not all(row.any() for row in rows):  # its substitute for a missing state
        raise ServerError("llama-server returned a hidden state of zeros")
    return torch.from_numpy(np.stack(rows))
