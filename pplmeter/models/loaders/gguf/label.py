"""Describe a GGUF by the types that its tensors really have.

llama-quantize records the type that it was asked for, but it falls back to other types
for rows that are not a multiple of the block size.
"""

from collections import Counter

from pplmeter.models.loaders.gguf.reader import GgufFile

MIN_LISTED_FRACTION = 0.005  # less would be printed as 0%


def format_gguf_label(file: GgufFile) -> str:
    """Return a label such as "GGUF Q8_0" or "GGUF Q4_K_M (Q4_K 78%, Q6_K 22%)".

    The percentages count the weights of matrices; norms and biases are always floats.
    "mixed" replaces a recorded type that no tensor has.
    """
    counts: Counter[str] = Counter()
    for tensor in file.tensors:
        if len(tensor.shape) > 1:
            counts[tensor.tensor_type.name] += int(tensor.n_elements)
    fractions = {
        name: count / counts.total()
        for name, count in counts.most_common()
        if count >= MIN_LISTED_FRACTION * counts.total()
    }
    if len(fractions) == 1:
        return f"GGUF {next(iter(fractions))}"
    recorded = file.type_name
    is_present = any(is_base_type(name, recorded) for name in fractions)
    mix = ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions.items())
    return f"GGUF {recorded if is_present else 'mixed'} ({mix})"


def is_base_type(tensor_type: str, file_type: str) -> bool:
    """Return whether `file_type` is named after `tensor_type`, as Q4_K_M is after Q4_K.

    IQ3_M is made of IQ3_S, so for those types only the bit width is compared.
    """
    is_iq_type = tensor_type.startswith("IQ") and not tensor_type.endswith("_NL")
    return file_type.startswith(tensor_type[:3] if is_iq_type else tensor_type)
