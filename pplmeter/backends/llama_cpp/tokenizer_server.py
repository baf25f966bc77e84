"""A llama-server that has a GGUF's vocabulary and none of its weights.

All models are tokenized before any is loaded, and llama-server cannot load only a
vocabulary. So the tokenizer's header keys are copied into a minimal model.
"""

import struct
import threading
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np

from pplmeter.backends.llama_cpp.installation import Installation
from pplmeter.backends.llama_cpp.server import LlamaServer, run_server
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.loaders.gguf.vocabulary import KEY_PREFIX

FILE_HEADER = struct.Struct("<4sIQQ")  # magic, version, tensor count and key count
HIDDEN_SIZE = 2
MATRIX_NAMES = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
SERVER_OPTIONS = {"threads": "1", "device": "none", "fit": "off", "batch-size": "32"}
IDLE_TIMEOUT_SECONDS = 5.0


def write_vocabulary_model(file: GgufFile, token_count: int, path: Path) -> None:
    """Write to `path` a one-layer model with the `token_count` tokens of `file`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(file.get_value("general.name", "model"))  # it selects Phi-3's rules
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_feed_forward_length(HIDDEN_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {
        "token_embd": (token_count, HIDDEN_SIZE),
        **dict.fromkeys(["output_norm", "blk.0.attn_norm"], (HIDDEN_SIZE,)),
        "blk.0.ffn_norm": (HIDDEN_SIZE,),
        **{f"blk.0.{name}": (HIDDEN_SIZE, HIDDEN_SIZE) for name in MATRIX_NAMES},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    # GGUFWriter takes seconds for a vocabulary, so those keys are inserted as bytes.
    # That moves the aligned start of the weights, but they are all zero.
    contents = path.read_bytes()
    *leading_values, key_count = FILE_HEADER.unpack_from(contents)
    fields = [field for key, field in file.fields.items() if key.startswith(KEY_PREFIX)]
    with path.open("wb") as output:
        output.write(FILE_HEADER.pack(*leading_values, key_count + len(fields)))
        output.writelines(part.tobytes() for field in fields for part in field.parts)
        output.write(contents[FILE_HEADER.size :] + bytes(gguf.GGUF_DEFAULT_ALIGNMENT))


class TokenizerServer:
    """Starts on demand, and stops when idle, since a tokenizer has no end of use."""

    def __init__(
        self, installation: Installation, file: GgufFile, token_count: int
    ) -> None:
        self.installation, self.file, self.token_count = installation, file, token_count
        self.lock, self.stack = threading.RLock(), ExitStack()
        self.server: LlamaServer | None = None
        self.idle_timer: threading.Timer | None = None

    def tokenize_texts(self, texts: list[str], **parameters: bool) -> list[list[Any]]:
        """Return /tokenize's tokens for each of `texts`, with its `parameters`."""
        with self.lock:
            if self.idle_timer:
                self.idle_timer.cancel()
            try:
                server = self.server or self.start()
                bodies = ({"content": text, **parameters} for text in texts)
                tokens = [server.post_json("/tokenize", b)["tokens"] for b in bodies]
            except BaseException:
                self.stop()
                raise
            self.idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self.stop)
            self.idle_timer.daemon = True
            self.idle_timer.start()
            return tokens

    def start(self) -> LlamaServer:
        with TemporaryDirectory(prefix="pplmeter-", ignore_cleanup_errors=True) as name:
            path = Path(name, "vocabulary.gguf")
            write_vocabulary_model(self.file, self.token_count, path)
            self.server = self.stack.enter_context(
                run_server(self.installation, path, SERVER_OPTIONS)
            )
        return self.server

    def stop(self) -> None:
        with self.lock:
            if self.idle_timer:
                self.idle_timer.cancel()
            self.server = None
            self.stack.close()
