"""A GGUF file that llama-server will run, with the build and the options to use."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from pplmeter.backends.llama_cpp.installation import Installation, find_installation
from pplmeter.backends.llama_cpp.spec import (
    ServerOptions,
    format_options,
    has_llama_cpp_suffix,
    parse_llama_cpp_spec,
)
from pplmeter.backends.llama_cpp.tokenizer import load_llama_cpp_tokenizer
from pplmeter.errors import PplmeterError
from pplmeter.models.checkpoint import Checkpoint, ModelIdentity, ModelInfo
from pplmeter.models.devices import choose_device
from pplmeter.models.loaders.gguf.label import format_gguf_label
from pplmeter.models.loaders.gguf.reader import (
    GgufFile,
    find_shards,
    format_selected_file,
    pin_shards,
)
from pplmeter.models.loaders.gguf.support import find_unverified_feature
from pplmeter.models.model_spec import parse_model_spec
from pplmeter.models.repository import resolve_repository
from pplmeter.models.tokenizer import resolve_tokenizer
from pplmeter.options import Options, is_distributed_launch

RUNTIME_NAME = "llama.cpp"
HEAD_CAVEAT = (
    "its output matrix was applied in float32; llama.cpp's kernel for that product was "
    "not measured, and differs by a KL of about {kl:.1g} on a short probe"
)
GPU_LAYER_OPTIONS = "gpu-layers", "n-gpu-layers"


@dataclass(frozen=True, kw_only=True)
class LlamaCppCheckpoint(Checkpoint):
    backend: ClassVar[str] = RUNTIME_NAME
    file: GgufFile
    installation: Installation
    server_options: ServerOptions  # the caller's
    gpus: tuple[str, ...]  # the server's, by llama.cpp's names
    head_device: str  # by torch's name

    @property
    def vocabulary_size(self) -> int:
        tensors = self.file.tensors_by_name
        matrix = tensors.get("output.weight") or tensors["token_embd.weight"]
        return int(matrix.shape[-1])

    @property
    def context_limit(self) -> int | None:
        return self.file.get_hyperparameter("context_length") or None

    @property
    def device(self) -> str:
        """The devices that hold the server's layers."""
        layer_counts = [self.server_options.get(key) for key in GPU_LAYER_OPTIONS]
        return ",".join(self.gpus) if self.gpus and "0" not in layer_counts else "cpu"

    @property
    def dtype(self) -> str:
        """The runtime and its options, which determine the arithmetic."""
        options = format_options(self.server_options)
        return f"{RUNTIME_NAME},{options}" if options else RUNTIME_NAME

    def get_identity(self) -> ModelIdentity:
        return ModelIdentity(
            revision=self.revision,
            dtype=RUNTIME_NAME,
            device_type=re.split(r"[\d,]", self.device)[0].lower(),
            runtime=f"{self.installation.build} {format_options(self.server_options)}",
        )

    def get_model_info(self, head_kl: float) -> ModelInfo:
        """`head_kl` is the KL divergence between llama.cpp's head and the rebuilt."""
        stored_bytes = sum(int(tensor.n_bytes) for tensor in self.file.tensors)
        weight_count = sum(int(tensor.n_elements) for tensor in self.file.tensors)
        return ModelInfo(
            dtype=self.dtype,
            quantization=format_gguf_label(self.file),
            device=self.device,
            weights_bytes=stored_bytes,
            stored_bytes=stored_bytes,
            bits_per_weight=8 * stored_bytes / weight_count,
            caveats=(HEAD_CAVEAT.format(kl=head_kl),),
        )


def open_gguf(name: str, tokenizer: Any, options: Options) -> LlamaCppCheckpoint:
    """Validate the model spec `name`. The other arguments are open_checkpoint()'s."""
    model, server_options = parse_llama_cpp_spec(name)
    spec = parse_model_spec(model)
    if has_llama_cpp_suffix(name):  # before a download
        find_installation(name)
    repository = resolve_repository(spec)
    file = GgufFile(find_shards(repository, spec.gguf))
    feature = None if has_llama_cpp_suffix(name) else find_unverified_feature(file)
    subject = f"{name} has {feature}, so it" if feature else name
    if spec.suffix:
        raise PplmeterError(
            f"{subject} runs on llama.cpp as it is; remove the suffix :{spec.suffix}"
        )
    check_causal_header(file)
    installation = find_installation(subject)
    head_device = choose_device(options)
    if device_names := server_options.get("device"):
        gpus = tuple(gpu for gpu in device_names.split(",") if gpu != "none")
    elif options.distributed and is_distributed_launch() and installation.gpus:
        gpus = installation.select_gpus(head_device)  # one GPU for each process
    else:
        gpus = installation.select_gpus(options.device and head_device)
    revision, fingerprints = pin_shards(repository, file.shards)
    has_own_tokenizer = tokenizer is None
    if has_own_tokenizer:
        tokenizer = load_llama_cpp_tokenizer(installation, file)
    else:
        tokenizer = resolve_tokenizer(tokenizer, options.trust_remote_code)
    return LlamaCppCheckpoint(
        name=name + format_selected_file(model, file.shards),
        tokenizer=tokenizer,
        revision=revision,
        has_rebuilt_tokenizer=has_own_tokenizer,
        file_fingerprints=fingerprints,
        file=file,
        installation=installation,
        server_options=server_options,
        gpus=gpus,
        head_device=head_device,
    )


def check_causal_header(file: GgufFile) -> None:
    """Raise if the header of `file` shows that it does not predict the next token."""
    if not file.get_hyperparameter("attention.causal", True):
        raise ValueError(
            f"it is not a causal language model: {file.architecture}.attention.causal "
            "is false"
        )
    if not {"output.weight", "token_embd.weight"} & file.tensors_by_name.keys():
        raise ValueError("it has neither output.weight nor token_embd.weight")
