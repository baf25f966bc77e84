"""Open a PEFT adapter on the weights beside it, its declared base, or the reference."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pplmeter.errors import PplmeterError
from pplmeter.hub import HubUnavailableError
from pplmeter.models.configs import get_quantization_config
from pplmeter.models.load_options import LoadOptions
from pplmeter.models.loaders import huggingface
from pplmeter.models.loaders.adapter_weights import (
    Adapter,
    get_saved_vocabulary_size,
    load_weights,
    read_adapter,
)
from pplmeter.models.model_spec import ModelNotFoundError, parse_model_spec
from pplmeter.models.repository import (
    ADAPTER_CONFIG_NAME,
    ModelRepository,
    has_weights,
    resolve_repository,
)
from pplmeter.models.tokenizer import load_tokenizer
from pplmeter.models.transformers_checkpoint import (
    TransformersCheckpoint,
)

RepositoryOpener = Callable[[ModelRepository, LoadOptions], TransformersCheckpoint]
IMAGE_TEXT_KEY = re.compile(r"\.(language_model|visual|vision_\w+)\.")
TOKENIZER_FILENAMES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model"


def is_adapter(repository: ModelRepository, options: LoadOptions) -> bool:
    return not options.gguf and bool(repository.find_file(ADAPTER_CONFIG_NAME))


def open_checkpoint(
    repository: ModelRepository, options: LoadOptions, open_base: RepositoryOpener
) -> TransformersCheckpoint:
    """Open the adapter in `repository`. `open_base` opens a base of any format."""
    adapter = read_adapter(repository)
    has_tokenizer = any(map(repository.find_file, TOKENIZER_FILENAMES))
    saved_tokenizer = None
    if options.tokenizer is None and has_tokenizer:
        saved_tokenizer = load_tokenizer(repository, options.trust_remote_code)
        options = replace(options, tokenizer=saved_tokenizer)
    base = open_base_checkpoint(adapter, options, open_base)
    vocabulary_size = get_saved_vocabulary_size(adapter)
    if vocabulary_size is None and saved_tokenizer is not None:
        # PEFT's loader then grows the embeddings to fit the tokenizer. Some base
        # tokenizers already exceed their embeddings, which adds no tokens.
        token_count = len(saved_tokenizer)
        if token_count > (base.vocabulary_size or token_count):
            if token_count > count_base_tokens(adapter, options, open_base):
                vocabulary_size = token_count
    return attach_adapter(base, adapter, options.name, vocabulary_size)


def open_base_checkpoint(
    adapter: Adapter, options: LoadOptions, open_base: RepositoryOpener
) -> TransformersCheckpoint:
    if has_weights(adapter.repository):
        return huggingface.open_checkpoint(adapter.repository, options)
    try:
        return open_declared_base(adapter, options, open_base)
    except ModelNotFoundError as error:
        base = use_reference_as_base(options, error)
    name = adapter.config.get("base_model_name_or_path")
    reason = f"its base, {name}, was not found" if name else "it names no base"
    caveat = f"{reason}, so it was put on the reference"
    return replace(
        base, caveats=(*base.caveats, caveat), unmeasured=(*base.unmeasured, caveat)
    )


def count_base_tokens(
    adapter: Adapter, options: LoadOptions, open_base: RepositoryOpener
) -> int:
    """Return the length of the base model's own tokenizer, or 0 if it has none."""
    try:
        base = open_base_checkpoint(
            adapter, replace(options, tokenizer=None), open_base
        )
    except HubUnavailableError:
        raise
    except PplmeterError:
        return 0
    return len(base.tokenizer)


def open_declared_base(
    adapter: Adapter, options: LoadOptions, open_base: RepositoryOpener
) -> TransformersCheckpoint:
    """Open `base_model_name_or_path` of `adapter`, or raise ModelNotFoundError."""
    if not (name := adapter.config.get("base_model_name_or_path")):
        raise ModelNotFoundError("base_model_name_or_path is empty")
    spec = parse_model_spec(name)
    if spec.revision and (revision := adapter.config.get("revision")):
        spec = spec._replace(revision=revision)
    repository = resolve_repository(spec)
    options = replace(options, name=name, gguf=spec.gguf)
    if not repository.find_file(ADAPTER_CONFIG_NAME):
        return open_base(repository, options)
    if not has_weights(repository):
        raise ModelNotFoundError(f"{name} contains only an adapter")
    return huggingface.open_checkpoint(repository, options)  # without its adapter


def use_reference_as_base(
    options: LoadOptions, reason: ModelNotFoundError
) -> TransformersCheckpoint:
    """Return `options.reference` with the adapter's suffix and tokenizer applied."""
    base = options.reference
    if base is None or base.has_adapter:
        raise PplmeterError(
            f"the base model of the adapter {options.name} was not found ({reason}); "
            f"correct base_model_name_or_path in its {ADAPTER_CONFIG_NAME}, or pass "
            "the base model as the reference of compare"
        )
    if options.suffix:
        if base.loaded is not None:
            raise PplmeterError(
                f"the base of {options.name} is a loaded model; "
                f"remove the suffix :{options.suffix}"
            )
        if base.label or get_quantization_config(base.config):
            options.check_no_quantizer()
        base = replace(base, dtype=options.dtype, suffix=options.suffix)
    if options.tokenizer is not None:
        base = replace(base, tokenizer=options.tokenizer)
    return base


def attach_adapter(
    base: TransformersCheckpoint,
    adapter: Adapter,
    name: str,
    vocabulary_size: int | None,
) -> TransformersCheckpoint:
    """Return a checkpoint called `name` that loads `adapter` on `base`.

    A `vocabulary_size` resizes the embeddings, as training did.
    """
    revision, fingerprints = adapter.repository.pin_files(lambda: adapter.paths)
    config = copy.deepcopy(base.config)
    if vocabulary_size is not None:
        config.get_text_config(decoder=True).vocab_size = vocabulary_size
    if any(map(IMAGE_TEXT_KEY.search, adapter.tensor_infos)):
        base = replace(base, needs_image_text_class=True)
    return replace(
        base,
        name=name,
        config=config,
        load=partial(load_weights, base, adapter),
        revision=f"{base.revision}+{revision}" if base.revision else revision,
        loaded=None,
        base=base.loaded,
        has_adapter=True,
        file_fingerprints=base.file_fingerprints + fingerprints,
        virtual_token_count=adapter.config.get("num_virtual_tokens") or 0,
    )
