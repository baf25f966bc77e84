# docs/benchmarks/guide.py is tangled from docs/ (checksum 93aff17c4a9f)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 16-guide-loop.md: guide-header
"""The baseline: the loop of Hugging Face's perplexity guide, with an exact mean.

As a command, it prints the mean loss: python guide.py MODEL FILE WINDOW STRIDE
"""

import sys
from pathlib import Path

import torch
import transformers


# 16-guide-loop.md: guide-load
def load_model(name, dtype="float32"):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoTokenizer.from_pretrained(name)


# 16-guide-loop.md: guide-windows
def iter_window_losses(model, ids, window, stride):
    """Yield (mean loss, scored token count) for each window of `ids` [1, tokens]."""
    length, previous_end = ids.shape[1], 0
    for start in range(0, length, stride):
        stop = min(start + window, length)
        n = stop - previous_end  # tokens not covered by an earlier window
        inputs = ids[:, start:stop].to(model.device)
        labels = inputs.clone()
        labels[:, :-n] = -100
        scored_count = (labels[:, 1:] != -100).sum().item()
        if scored_count:
            with torch.no_grad():
                mean_loss = model(inputs, labels=labels).loss.item()
            yield mean_loss, scored_count
        previous_end = stop
        if previous_end == length:
            break


# 16-guide-loop.md: guide-loss
def compute_guide_loss(model, tokenizer, texts, window, stride):
    """Return the mean loss over every scored token of `texts`."""
    loss_sum, token_count = 0.0, 0
    for text in texts:
        ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
        for mean_loss, scored_count in iter_window_losses(model, ids, window, stride):
            loss_sum += mean_loss * scored_count
            token_count += scored_count
    return loss_sum / token_count


if __name__ == "__main__":
    name, path, window, stride = sys.argv[1:]
    text = Path(path).read_text(encoding="utf-8")
    print(compute_guide_loss(*load_model(name), [text], int(window), int(stride)))
