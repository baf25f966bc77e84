"""Definitions of the terms that the HTML page uses as column and row headers."""

from pplmeter.core.intervals import MIN_TOKENS

DEFINITIONS = {
    "perplexity": "How many tokens the model is choosing between at each step, in "
    "effect. Lower is better. A token is a word or a part of one.",
    "reference": "The perplexity of the model that the others are compared with, on "
    "the same tokens.",
    "change": "How far the perplexity lies above (+) or below (-) the reference's. "
    "12x is twelve times as high.",
    "95% interval": "The range that the figure plausibly lies in, since it varies from "
    "one part of a text to the next.",
    "verdict": "Worse or better if the whole interval lies on that side of zero, "
    "however small the change. Not distinguishable if it includes zero. Undecided if "
    f"the evidence is insufficient, as with fewer than {MIN_TOKENS} tokens. A group's "
    "verdict is stricter: it is corrected for the number of groups.",
    "gates": "Whether the candidate meets the limits that were set, on the whole text "
    "and in its groups. Undecided if what was measured cannot show that.",
    "could miss": "The largest share of the text that the sample could have "
    "missed altogether, at 95% confidence.",
    "size": "The weights as a checkpoint holds them, packed and with their scales.",
    "bits/weight": "The size divided by the number of parameters. Layers that were "
    "not quantised, such as embeddings, count too.",
    "ratio": "The perplexity divided by the reference's.",
    "loss (nats)": "The mean surprise at a token: minus the natural logarithm of the "
    "probability that the model gave it.",
    "bits/token": "The loss in bits.",
    "bits/byte": "The loss in bits for each byte of text. Unlike perplexity, it can be "
    "compared across tokenizers.",
    "bits/character": "The loss in bits for each character.",
    "word perplexity": "Perplexity for each word, instead of each token.",
    "KL": "How far its predictions diverge from the reference's (Kullback-Leibler "
    "divergence, in nats). 0 is identical.",
    "KL p99": "One token in a hundred has a higher KL than this.",
    "top-1": "How often both models rank the same token first.",
    "tokens/s": "The speed of scoring in this run, not of generating text.",
    "windows": "How many spans of the text were scored.",
    "window/stride": "How many tokens the model reads at once, and how far it moves on "
    "each time.",
    "protocol": "The rules by which the text is split into windows. BOS is a token "
    "that marks the start of a text.",
}
