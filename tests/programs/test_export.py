import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint
import transformers
from safetensors.torch import load_file, save_file

from reference import pytorch
from reference.runs import BIN, ROOT, answer, run, write_lines
from reference.tiny_models import FAMILIES


def train(small, output, *more):
    job = ["--model", small.model, "--data", small.data, "--global-batch", 4, "--lr", 0.01, "--lr-schedule", "constant"]
    answer("train", *job, "--gpus", 3, "--sharding", "zero3", "--save-every", 2, "--output", output, *more)
    return output


def assert_same(actual, expected, dtype=torch.float32):
    assert actual.keys() == expected.keys()
    assert all(actual[name].dtype == dtype and torch.equal(actual[name], expected[name].to(dtype)) for name in actual)


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    return train(small, tmp_path_factory.mktemp("run"), "--steps", 4)


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_a_checkpoint_that_was_moved_becomes_the_model_in_any_dtype(name, dtype, finished, tmp_path):
    moved = shutil.copytree(finished / "checkpoints" / "step-0000000004", tmp_path / "moved")
    assert answer("export", moved, "--dtype", name, "--output", tmp_path / "out")["kind"] == "model"
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), load_file(finished / "model.safetensors"), dtype)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype


def test_a_runs_folder_gives_its_newest_whole_state(finished, small, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "run")
    assert answer("export", copy, "--output", tmp_path / "a")["from"] == str(copy)
    assert_same(load_file(tmp_path / "a" / "model.safetensors"), load_file(finished / "model.safetensors"))

    (copy / "config.json").unlink()
    victim = copy / "checkpoints" / "step-0000000004" / "rank-1.safetensors"
    victim.write_bytes(victim.read_bytes()[:-1])
    assert f"passed over: {victim}" in run("export", copy, "--output", tmp_path / "b").stderr
    shorter = train(small, tmp_path / "shorter", "--steps", 2)
    assert_same(load_file(tmp_path / "b" / "model.safetensors"), load_file(shorter / "model.safetensors"))

    for words in ([victim.parent, "--output", tmp_path / "c"], [copy, "--output", tmp_path / "b"], [copy]):
        assert run("export", *words).returncode == 2
    assert not (tmp_path / "c").exists()


def test_an_export_carries_the_tokenizer_and_the_chat_format(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue."}]}
    job = ["--model", ROOT / "examples" / "tiny-model", "--from-scratch", "--chat-template", "zephyr", "--steps", 1]
    data = write_lines(tmp_path / "chats.jsonl", [chat])
    answer("train", *job, "--data", data, "--save-every", 1, "--output", tmp_path / "run")
    answer("export", tmp_path / "run" / "checkpoints", "--output", tmp_path / "out")
    exported = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} < exported.keys()
    assert exported == {name: (tmp_path / "run" / name).read_bytes() for name in exported}


def test_lora_gives_an_adapter_or_the_model_that_peft_would_merge(small, tmp_path):
    output = train(small, tmp_path / "run", "--steps", 2, "--tuning", "lora", "--lora-alpha", 32)
    assert answer("export", output / "checkpoints", "--output", tmp_path / "adapter")["kind"] == "adapter"
    expected = (
        peft.PeftModel.from_pretrained(pytorch.load_model(small.model), tmp_path / "adapter")
        .merge_and_unload()
        .state_dict()
    )
    assert not torch.equal(
        *(
            weights["model.layers.0.self_attn.q_proj.weight"]
            for weights in (expected, pytorch.load_model(small.model).state_dict())
        )
    )
    for source, merged in [(output / "checkpoints", tmp_path / "a"), (output, tmp_path / "b")]:
        answer("export", source, "--merge", "--output", merged)
        torch.testing.assert_close(pytorch.load_model(merged).state_dict(), expected)

    other = train(small, tmp_path / "other", "--steps", 1)
    done = run("export", output / "checkpoints", "--merge", "--model", other, "--output", tmp_path / "c")
    assert (done.returncode, "not the model that the adapter was trained on" in done.stderr) == (2, True)


def test_an_export_needs_less_memory_than_one_tensor(small, tmp_path):
    config = FAMILIES["llama-3.2"] | {"vocab_size": 400_000, "hidden_size": 64, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = ["--model", tmp_path, "--from-scratch", "--data", small.data, "--optimizer", "sgd", "--global-batch", 1]
    answer("train", *job, "--steps", 1, "--save-every", 1, "--output", tmp_path / "run")
    export = [BIN / "headroom", "export", tmp_path / "run" / "checkpoints", "--output", tmp_path / "out"]
    subprocess.run(["prlimit", f"--data={32 << 20}", *export], check=True)
    assert (tmp_path / "out" / "model.safetensors").stat().st_size > 96 << 20


def test_the_checkpoint_of_version_1_still_exports(tmp_path):
    answer("export", ROOT / "tests" / "fixtures" / "checkpoint-v1" / "run", "--output", tmp_path / "out")
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())


def test_in_a_trainer_folder_the_loadable_model_is_named(small, tmp_path):
    model = pytorch.load_model(small.model)
    for name in ("checkpoint-90", "checkpoint-100", "."):
        model.save_pretrained(tmp_path / name)
    assert Path(answer("export", tmp_path)["folder"]) == tmp_path

    weights = load_file(tmp_path / "model.safetensors")
    for sharded in (lambda tensor: tensor[:0], lambda tensor: tensor.flatten()[::2].clone()):
        save_file({name: sharded(tensor) for name, tensor in weights.items()}, tmp_path / "model.safetensors")
        done = run("export", tmp_path)
        assert f"The model is {tmp_path / 'checkpoint-100'}" in done.stdout
        assert "saved while still sharded" in done.stderr
    for checkpoint in list(tmp_path.glob("checkpoint-*")):
        shutil.rmtree(checkpoint)
    assert run("export", tmp_path).returncode == 2

    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "checkpoint-5")
    assert answer("export", tmp_path)["kind"] == "adapter"


def convert(folder, model_folder, tmp_path):
    """Follows the advice, and returns the model."""
    output = tmp_path / "my 'model' $(x)"
    words = shlex.split(answer("export", folder, "--output", output)["command"])
    subprocess.run([Path(sys.executable).parent / words[0], *words[1:]], check=True, capture_output=True)
    shutil.copy(model_folder / "config.json", output)
    return pytorch.load_model(output)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_conversion_named_for_fsdps_shards_gives_the_model(tmp_path):
    source = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "source")
    expected = pytorch.load_model(source).state_dict()
    shards = tmp_path / "run" / "checkpoint-7" / "pytorch_model_fsdp_0"
    torch.distributed.checkpoint.save({"model": expected}, checkpoint_id=shards, no_dist=True)
    assert_same(convert(tmp_path / "run", source, tmp_path).state_dict(), expected)


SAVE_WITH_DEEPSPEED = """
import os, sys, deepspeed, torch, transformers
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2] + ".store", rank=0, world_size=1)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
engine.save_checkpoint(sys.argv[2])
os._exit(0)  # as in accelerate_on_loopback.py
"""


def test_the_conversion_named_for_deepspeeds_shards_gives_the_model(tmp_path, monkeypatch):
    for name, value in {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    source = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "source")
    (tmp_path / "run").mkdir()
    subprocess.run([sys.executable, "-c", SAVE_WITH_DEEPSPEED, source, tmp_path / "run" / "checkpoint-7"], check=True)
    assert_same(convert(tmp_path / "run", source, tmp_path).state_dict(), pytorch.load_model(source).state_dict())
