"""Decide whether a model without the suffix is a GGUF that only llama.cpp runs."""

from pplmeter.models.model_spec import is_gguf_filename, parse_model_spec
from pplmeter.models.packages import is_installed
from pplmeter.models.repository import (
    ADAPTER_CONFIG_NAME,
    WEIGHT_FILENAMES,
    resolve_repository,
)
lazy from pplmeter.models.loaders.gguf.reader import GgufFile, find_shards
lazy from pplmeter.models.loaders.gguf.support import find_unverified_feature


def requires_llama_cpp(name: str) -> bool:
    """Return whether the model spec `name` is a GGUF that must not be dequantized.

    A Hub id that does not mention GGUF costs no request. If it is such a file after
    all, the GGUF loader rejects it, and names the suffix.
    """
    spec = parse_model_spec(name)
    is_other_hub_id = spec.revision and not spec.gguf and "gguf" not in name.lower()
    if is_other_hub_id or not is_installed("gguf"):
        return False
    repository = resolve_repository(spec)
    if not spec.gguf:
        filenames = set(repository.list_files())
        has_other_weights = filenames & {ADAPTER_CONFIG_NAME, *WEIGHT_FILENAMES}
        if has_other_weights or not any(map(is_gguf_filename, filenames)):
            return False
    file = GgufFile(find_shards(repository, spec.gguf))
    return find_unverified_feature(file) is not None
