"""`headroom check`: finding the model, and answering without one."""

import pytest

from checking import asked_for, check, run_check, write
from set_ups import CARD, SMALL


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", "llama-3-8b"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b"),
        ("/m/Qwen2.5-7B-Instruct/", "qwen2.5-7b"),
        ("mistralai/Mistral-7B-Instruct-v0.2", "mistral-7b"),
        ("/c/models--Qwen--Qwen3-4B-Base/snapshots/0a1b", "qwen3-4b"),
    ],
)
def test_another_release_of_a_model_is_matched_to_its_preset(tmp_path, name, preset):
    result = check(tmp_path, f"{SMALL} --model_name_or_path {name}", *CARD)
    assert result["model"]["name"] == preset
    assert any(f"taken by its name to be {preset}" in line for line in result["assumptions"])


def test_a_model_that_cannot_be_found_is_asked_for(tmp_path):
    command = f"{SMALL} --model_name_or_path mistralai/Mistral-7B-Instruct-v0.3"
    assert asked_for(tmp_path, command, *CARD) == ["--model"]
    assert "did you mean 'mistral-7b'?" in run_check(tmp_path, command, *CARD).stderr
    assert check(tmp_path, command, *CARD, "--parameters", 10**8)["verdict"] == "unknown"


def test_a_count_of_parameters_gives_a_floor_and_never_a_fit(tmp_path):
    write(
        tmp_path,
        {
            "ddp.yaml": "distributed_type: MULTI_GPU\nnum_processes: 5\nmixed_precision: bf16\n",
            "voice.json": {"model_type": "vits"},
        },
    )
    small = check(tmp_path, "ddp.yaml", "--model", "voice.json", "--gpu", "a100-80gb", "--parameters", 10**8)
    assert (small["verdict"], small["floor"]["gpu_bytes"]) == ("unknown", 16 * 10**8)
    assert check(tmp_path, "ddp.yaml", "--gpu", "a100-80gb", "--parameters", 7 * 10**9)["verdict"] == "gpu-oom"


@pytest.mark.parametrize("model", ["qwen3-0.6b", "llama-2-70b"])
@pytest.mark.parametrize(
    ("stage", "offloads", "on_gpu", "on_host"), [(1, False, 4 + 12 / 4, 0), (3, False, 16 / 4, 0), (2, True, 2, 16)]
)
def test_a_floor_lies_between_zeros_published_bytes_and_a_real_models_peak(
    model, stage, offloads, on_gpu, on_host, tmp_path
):
    zero = {"stage": stage} | ({"offload_optimizer": {"device": "cpu"}} if offloads else {})
    write(tmp_path, {"ds.json": {"zero_optimization": zero, "bf16": {"enabled": True}}})
    job = ["ds.json", "--gpu", "a100-80gb", "--gpus", 4]
    real = check(tmp_path, *job, "--model", model, "--seq-len", 16, "--micro-batch", 1, "--grad-accum", 1)
    parameters = real["model"]["parameters"]
    floor = check(tmp_path, *job, "--parameters", parameters)["floor"]
    assert 0.99 * on_gpu * parameters <= floor["gpu_bytes"] <= real["gpu"]["peak_allocated_bytes"]
    assert 0.99 * on_host * parameters <= floor["host_bytes"] <= real["host"]["peak_bytes"]
