"""Open a model spec, or a model that the caller has loaded, as a checkpoint."""

import os
from functools import cache
from typing import Any

from torch import nn

from pplmeter.compat.quanto import unwrap_model
from pplmeter.errors import PplmeterError, wrap_errors
from pplmeter.models.configs import check_causal_config
from pplmeter.models.devices import choose_device
from pplmeter.models.formats import open_repository
from pplmeter.models.load_options import LoadOptions
from pplmeter.models.model_spec import QUANTIZERS, ModelNotFoundError, parse_model_spec
from pplmeter.models.packages import check_packages_installed
from pplmeter.models.patching import run_warmup_forward
from pplmeter.models.remote_code import wrap_open_errors
from pplmeter.models.repository import ModelRepository, resolve_repository
from pplmeter.models.tokenizer import Tokenizer, load_tokenizer, resolve_tokenizer
from pplmeter.models.transformers_checkpoint import (
    LoadedModel,
    Model,
    TransformersCheckpoint,
    format_dtype,
)
from pplmeter.options import DTYPES, Options

resolve_repository_once = cache(resolve_repository)


def open_model(
    model: Any,
    tokenizer: Any,
    options: Options,
    reference: TransformersCheckpoint | None = None,
) -> TransformersCheckpoint:
    """Validate all that can be validated without loading the weights.

    Args:
        model: A model spec, a path, or a loaded model.
        tokenizer: A tokenizer or its name. None selects the checkpoint's.
        options: Supplies `device`, `dtype` and `trust_remote_code`.
        reference: The model that `model` is compared with, if any.
    """
    trust_remote_code = options.trust_remote_code
    if not isinstance(model, str | os.PathLike):
        tokenizer = resolve_tokenizer(tokenizer, trust_remote_code)
        return open_loaded_model(model, tokenizer, trust_remote_code, reference)
    name = os.fspath(model)
    with wrap_errors(f"cannot open {name}"):
        spec = parse_model_spec(name)
    if spec.suffix in QUANTIZERS:
        check_packages_installed(f":{spec.suffix}", "bitsandbytes")
    device = choose_device(options)
    # A CPU with no float16 arithmetic is several times slower in it than in float32.
    default_dtype = options.dtype or ("float32" if device == "cpu" else "auto")
    load_options = LoadOptions(
        name=name,
        tokenizer=resolve_tokenizer(tokenizer, trust_remote_code),
        dtype=spec.suffix if spec.suffix in DTYPES else default_dtype,
        device=device,
        suffix=spec.suffix,
        gguf=spec.gguf,
        trust_remote_code=trust_remote_code,
        reference=reference,
    )
    with wrap_open_errors(name):
        return open_repository(resolve_repository(spec), load_options)


def open_loaded_model(
    model: Model,
    tokenizer: Tokenizer | None,
    trust_remote_code: bool,
    reference: TransformersCheckpoint | None,
) -> TransformersCheckpoint:
    """Wrap the caller's `model`, whose dtype and device are never changed."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = unwrap_model(model)
    if not hasattr(model, "named_modules") or not hasattr(model, "config"):
        raise PplmeterError(
            "a model must be a Hub id, a directory, a GGUF file or a transformers "
            f"model; got {type(model).__name__}"
        )
    if reference is not None and reference.loaded is not None:
        check_not_nested(model, reference.loaded)
    path = getattr(model, "name_or_path", "")
    name = path or type(model).__name__
    check_causal_config(model.config, name)
    if tokenizer is None:
        if not path:
            raise PplmeterError(f"{name} has no name_or_path; pass tokenizer=")
        tokenizer = load_tokenizer(resolve_origin(path), trust_remote_code)
    with wrap_errors(f"{name} cannot run"):
        run_warmup_forward(model)
    peft_config = getattr(model, "active_peft_config", None)
    return TransformersCheckpoint(
        name=name,
        config=model.config,
        tokenizer=tokenizer,
        dtype=format_dtype(model.dtype),
        device=str(model.device),
        load=lambda _: LoadedModel(model),
        loaded=model,
        has_adapter=hasattr(model, "peft_config"),
        virtual_token_count=getattr(peft_config, "num_virtual_tokens", None) or 0,
    )


def check_not_nested(model: Model, reference: Model) -> None:
    """Reject a PeftModel and its base: PEFT injects its layers into the base itself."""
    is_nested = reference in model.modules() or model in reference.modules()
    if is_nested and model is not reference:
        raise PplmeterError(
            "one model wraps another, so both compute the same logits; "
            "pass the base model by name"
        )


def resolve_origin(name_or_path: str) -> ModelRepository:
    """Return the repository of a loaded model. The Hub is queried once a process."""
    try:
        spec = parse_model_spec(name_or_path)
        return (resolve_repository_once if spec.revision else resolve_repository)(spec)
    except ModelNotFoundError as error:
        raise PplmeterError(
            f"the model was loaded from {name_or_path}, which no longer has its "
            f"tokenizer; pass tokenizer= ({error})"
        ) from error
