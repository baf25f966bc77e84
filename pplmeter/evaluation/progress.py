"""The progress bar of one model."""

import math
import sys

lazy from tqdm import tqdm

from pplmeter.core.units import perplexity_from_loss
from pplmeter.errors import escape_control_characters
from pplmeter.metrics.measurement import Measurement


class ProgressBar:
    """Counts windows, and shows the perplexity so far."""

    def __init__(self, model_name: str, window_count: int) -> None:
        self.total_loss, self.token_count = 0.0, 0
        self.bar = tqdm(
            desc=escape_control_characters(model_name[-40:]),
            total=window_count,
            unit="window",
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def extend_total(self, window_count: int) -> None:
        self.bar.total += window_count

    def update(self, measurement: Measurement) -> None:
        losses = measurement.metrics["loss"]
        self.total_loss += math.fsum(losses.tolist())
        self.token_count += len(losses)
        perplexity = perplexity_from_loss(self.total_loss / self.token_count)
        self.bar.set_postfix_str(f"ppl {perplexity:.5g}", refresh=False)
        self.bar.update(len(measurement.windows))

    def close(self) -> None:
        self.bar.close()
