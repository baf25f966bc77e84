"""Find llama-server, and ask it for its build and its devices."""

import os
import re
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.models.file_fingerprint import FileStat

EXECUTABLE_VARIABLE = "PPLMETER_LLAMA_SERVER"
INSTALL_COMMANDS = (
    "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
)
# These would set llama-server's options, or change its KV cache, without a record.
IGNORED_VARIABLE_PREFIXES = "LLAMA_", "AIP_"
# The prefixes of llama.cpp's device names for each of torch's device types.
DEVICE_PREFIXES = {"cuda": ("CUDA", "ROCm"), "mps": ("MTL", "Metal"), "xpu": ("SYCL",)}
QUERY_TIMEOUT_SECONDS = 120


class Installation(NamedTuple):
    executable: str
    build: str  # its number and commit
    gpus: tuple[str, ...]  # llama.cpp's names, such as CUDA0

    def select_gpus(self, device: str | None) -> tuple[str, ...]:
        """Return the GPUs that torch's name `device` means; all of them for None."""
        if device is None:
            return self.gpus
        device_type, _, index = device.partition(":")
        if device_type == "cpu":
            return ()
        prefixes = DEVICE_PREFIXES.get(device_type, ())
        gpus = tuple(gpu for gpu in self.gpus if gpu.startswith(prefixes))
        if index:
            gpus = tuple(gpu for gpu in gpus if re.sub(r"\D", "", gpu) == index)
        if not gpus:
            raise PplmeterError(
                f"llama-server has no device for {format_option('device', device)}; "
                f"choose one with its option device={'|'.join([*self.gpus, 'none'])}"
            )
        return gpus


def find_installation(subject: str) -> Installation:
    """Return the installed llama-server. `subject` is what needs it, for an error."""
    configured = os.environ.get(EXECUTABLE_VARIABLE)
    executable = shutil.which(os.path.expanduser(configured or "llama-server"))
    if executable is None and configured:
        raise PplmeterError(
            f"{EXECUTABLE_VARIABLE} must be the path of llama-server; got {configured}"
        )
    if executable is None:
        raise PplmeterError(
            f"{subject} needs llama-server, which is not on PATH; install it with "
            f"{INSTALL_COMMANDS}, or set {EXECUTABLE_VARIABLE} to its path"
        )
    with wrap_errors(f"cannot run {executable}"):
        path = Path(executable).absolute()
        return query_installation(str(path), FileStat.from_path(path))


@lru_cache(maxsize=4)
def query_installation(executable: str, stat: FileStat) -> Installation:
    """Run `executable` twice. `stat` is only part of the cache key."""
    output = run_query(executable, "--version")
    if not (version := re.search(r"^version: (.+)", output, re.MULTILINE)):
        raise ValueError(f"it printed no version of llama.cpp: {output}")
    listing = run_query(executable, "--list-devices").partition("Available devices:")[2]
    devices = re.findall(r"^ +(\w+): ", listing, re.MULTILINE)
    gpus = tuple(device for device in devices if device != "BLAS")
    return Installation(executable, version[1].strip(), gpus)


def run_query(executable: str, flag: str) -> str:
    """Return all that `executable` prints for `flag`."""
    return subprocess.run(
        [executable, flag],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=build_environment(),
        timeout=QUERY_TIMEOUT_SECONDS,
    ).stdout


def build_environment() -> dict[str, str]:
    """Return a copy of the environment in which only arguments configure the server."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(IGNORED_VARIABLE_PREFIXES)
    }
    # Newer builds read llama.cpp/config.ini in the user's configuration directory.
    environment |= dict.fromkeys(["XDG_CONFIG_HOME", "APPDATA"], os.devnull)
    return environment | {"GGML_NO_BACKTRACE": "1"}  # a crash would start a debugger
