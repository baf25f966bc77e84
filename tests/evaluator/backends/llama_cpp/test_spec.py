"""The suffix :llama.cpp, its options, and the choice of devices."""

import pytest

import pplmeter
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter import PplmeterError
from pplmeter.backends.llama_cpp.installation import Installation
from pplmeter.backends.llama_cpp.spec import parse_llama_cpp_spec, to_arguments


@pytest.mark.parametrize(
    "suffix, arguments",
    [
        ("", ""),
        (",swa-full,cache_type_k=q8_0", "--swa-full --cache-type-k q8_0"),
        (",tensor-split=3,1,gpu-layers=-1", "--tensor-split 3,1 --gpu-layers -1"),
        (",device=CUDA0,CUDA1,no-repack", "--device CUDA0,CUDA1 --no-repack"),
        (",override-tensor=exps=CPU", "--override-tensor exps=CPU"),
    ],
)
def test_options_become_arguments(suffix, arguments):
    model, options = parse_llama_cpp_spec(f"team/m:Q4_0:llama.cpp{suffix}")
    assert (model, to_arguments(options)) == ("team/m:Q4_0", arguments.split())


@pytest.mark.parametrize(
    "key",
    """host port api-key api-key-file model hf-repo lora override-kv pooling
    ubatch-size log-disable tools fim-qwen-7b-default no-cache-prompt""".split(),
)
def test_reserved_option_is_rejected_by_name(key):
    with pytest.raises(PplmeterError, match=f"the option {key} cannot be set"):
        parse_llama_cpp_spec(f"m.gguf:llama.cpp,{key.replace('-', '_')}=1")


@pytest.mark.parametrize(
    "options, message",
    [
        ("", "long options.*got ''"),
        ("--threads=2", "without its leading dashes"),
        ("threads=", "invalid value ''"),
        ("swa-full=--metrics", "invalid value '--metrics'"),
        ("threads=1,threads=2", "threads is given twice"),
    ],
)
def test_malformed_option_is_rejected(options, message):
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(f"m.gguf:llama.cpp,{options}", "text")


def test_dtype_suffix_is_rejected(model_path):
    with pytest.raises(PplmeterError, match="remove the suffix :bfloat16"):
        pplmeter.score(f"{model_path}:bfloat16:llama.cpp", "text")


def test_missing_server_is_reported_with_the_install_command(monkeypatch, tmp_path):
    name = f"{CHECKPOINT_FIXTURES / 'llama-Q8_0.gguf'}:llama.cpp"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("PPLMETER_LLAMA_SERVER", raising=False)
    with pytest.raises(PplmeterError, match="conda install -c conda-forge llama.cpp"):
        pplmeter.score(name, "text")
    monkeypatch.setenv("PPLMETER_LLAMA_SERVER", str(tmp_path / "absent"))
    with pytest.raises(PplmeterError, match="PPLMETER_LLAMA_SERVER.*absent"):
        pplmeter.score(name, "text")


def test_torch_device_selects_gpus():
    installation = Installation("llama-server", "1", ("CUDA0", "CUDA1", "Vulkan0"))
    assert installation.select_gpus(None) == installation.gpus
    assert installation.select_gpus("cpu") == ()
    assert installation.select_gpus("cuda") == ("CUDA0", "CUDA1")
    assert installation.select_gpus("cuda:1") == ("CUDA1",)
    with pytest.raises(PplmeterError, match=r"device='mps'.*Vulkan0\|none"):
        installation.select_gpus("mps")
