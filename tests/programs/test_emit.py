"""`plan --emit`: its files against the real parsers, against `check`, and at work."""

import ast
import json
import os
import random
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from reference.runs import ROOT, answer, run, write_lines

JOB = "--model llama-3.2-1b --gpu a100-40gb --gpus 4 --seq-len 512 --global-batch 16"


def stand_in(folder, script):
    """An environment in which `accelerate` is this script."""
    (folder / "bin").mkdir()
    (folder / "bin" / "accelerate").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / "accelerate").chmod(0o755)
    return os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "DS_ACCELERATOR": "cpu"}


def launched_words(folder, emitted):
    environment = stand_in(folder, "printf '%s\\0' \"$@\"") | {"MASTER_ADDR": "127.0.0.1", "MACHINE_RANK": "0"}
    done = subprocess.run(
        ["bash", emitted / "launch.sh", "data", "out"],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "flags",
    [
        "--sharding ddp --precision amp-bf16 --tuning qlora --checkpointing full",
        "--sharding zero2 --offload optimizer --set pin_memory=true --set torch=2.4",
        "--sharding zero3 --offload optimizer,params --set reduce_bucket_size=auto --gpus 16",
        "--sharding fsdp-full --precision mixed-bf16 --set fsdp_no_sync=false",
        "--sharding fsdp-grad-op --precision mixed-fp16 --set fsdp_version=1",
    ],
)
def test_the_real_parsers_take_the_files(tmp_path, monkeypatch, flags):
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.commands import launch
    from accelerate.utils import launch as environments
    from deepspeed.runtime.zero.config import get_zero_config
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    emitted = tmp_path / "emitted"
    plan = answer("plan", *JOB.split(), *flags.split(), "--emit", emitted)
    strategy = plan["strategy"]
    words = launched_words(tmp_path, emitted)
    monkeypatch.chdir(emitted)
    launcher = launch._validate_launch_command(launch.launch_command_parser().parse_args(words[1:]))[0]
    assert (launcher.num_processes, launcher.num_machines) == (plan["cluster"]["gpus"], plan["cluster"]["nodes"])
    assert (launcher.use_deepspeed, launcher.use_fsdp) == ("zero" in flags, "fsdp" in flags)

    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    arguments, own = parser.parse_args_into_dataclasses(
        [*launcher.training_script_args, "--use_cpu"], return_remaining_strings=True
    )
    assert own[::2] == ["--model_name_or_path", "--data_path", "--max_length"]
    assert (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == (
        strategy["micro_batch"],
        strategy["grad_accum"],
    )
    ast.parse((emitted / "train.py").read_text())

    if launcher.use_deepspeed:
        config = HfTrainerDeepSpeedConfig(launcher.deepspeed_config_file)
        unset_hf_deepspeed_config()  # Or else every later model in this process would be sharded.
        config.trainer_config_process(arguments)
        config.trainer_config_finalize(arguments, type("Model", (), {"config": transformers.LlamaConfig()}), 10)
        zero = get_zero_config(config.config)
        assert (f"zero{int(zero.stage)}", zero.offload_optimizer.device) == (strategy["sharding"], "cpu")
        assert config.config["bf16"]["enabled"] is True
    if launcher.use_fsdp:
        monkeypatch.setattr(environments, "is_port_in_use", lambda _port: False)
        for name, value in environments.prepare_multi_gpu_env(launcher).items():
            if name.startswith("FSDP_"):
                monkeypatch.setenv(name, value)
        monkeypatch.setenv("FSDP_SYNC_MODULE_STATES", "false")  # It needs a GPU.
        plugin = FullyShardedDataParallelPlugin()
        assert plugin.auto_wrap_policy.__name__ == "transformer_auto_wrap_policy"
        assert (
            plugin.reshard_after_forward is True
            if plugin.fsdp_version == 2
            else plugin.sharding_strategy.name == "SHARD_GRAD_OP"
        )


@pytest.mark.parametrize("sharding", ["ddp", "zero3"])
def test_the_files_train_a_model_on_cpu_ranks_that_then_loads(tmp_path, small, sharding):
    emitted = tmp_path / "emitted"
    flags = f"--device cpu --gpus 2 --seq-len 24 --global-batch 4 --precision fp32 --sharding {sharding}"
    answer("plan", "--model", small.model, *flags.split(), "--set", "reduce_bucket_size=5000", "--emit", emitted)
    data = write_lines(tmp_path / "data.jsonl", ({"input_ids": [5, 6, 7, 8] * length} for length in (3, 4, 5, 6)))
    environment = stand_in(
        tmp_path, f'exec {shlex.join([sys.executable, str(ROOT / "tests/helpers/accelerate_on_loopback.py")])} "$@"'
    )
    options = ["--max_steps", "8", "--learning_rate", "1e-2"]
    done = subprocess.run(
        ["bash", emitted / "launch.sh", data, tmp_path / "out", *options],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert any(tmp_path.glob("out/checkpoint-8/global_step8/*rank_1*")) == (sharding == "zero3")
    assert (tmp_path / "out" / "checkpoint-8" / "rng_state_1.pth").exists()

    ids = torch.tensor([[5, 6, 7, 8] * 4])
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
        for folder in (small.model, tmp_path / "out")
    )
    assert after < before / 2


def test_check_finds_the_plan_in_what_was_emitted(tmp_path):
    draw = random.Random(3)
    options = {
        "--model": "llama-3.2-1b qwen3-0.6b gpt2",
        "--gpus": "1 4 16",
        "--precision": "fp32 amp-bf16 amp-fp16 mixed-bf16 pure-bf16",
        "--sharding": "ddp zero1 zero2 zero3 fsdp-full fsdp-grad-op",
        "--offload": "none optimizer",
        "--checkpointing": "none full",
        "--attention": "eager sdpa flash",
        "--loss": "plain fused",
        "--optimizer": "adamw adamw-8bit adafactor",
        "--tuning": "full lora qlora",
    }
    settings = "transformers=4.48 torch=2.4 fsdp_version=1 expandable_segments=true use_reentrant=true padded=false"
    settings += " reduce_bucket_size=auto pin_memory=false fsdp_no_sync=false double_quant=true kbit_upcast=false"
    compared = 0
    for trial in range(80):
        flags = [
            word
            for flag, values in options.items()
            if draw.random() < 0.7
            for word in (flag, draw.choice(values.split()))
        ]
        flags += [word for setting in draw.sample(settings.split(), 3) for word in ("--set", setting)]
        done = run("plan", *JOB.split(), *flags, "--emit", tmp_path / str(trial), "--json")
        assert done.returncode in (0, 1), (flags, done.stderr)
        if done.returncode == 1:
            assert not (tmp_path / str(trial)).exists()
            continue
        plan = json.loads(done.stdout)
        checked = answer("check", tmp_path / str(trial) / draw.choice(["launch.sh", "job.sbatch"]))
        for result in (plan, checked):
            del result["strategy"]["set"]
        assert checked["strategy"] == plan["strategy"], flags
        assert (checked["verdict"], checked["gpu"], checked["host"]["peak_bytes"]) == (
            plan["verdict"],
            plan["gpu"],
            plan["host"]["peak_bytes"],
        ), flags
        compared += 1
    assert compared >= 50


def test_a_hostile_name_stays_text(tmp_path):
    model = tmp_path / 'it\'s "$(touch ran)" `touch ran` é'
    shutil.copytree(ROOT / "examples" / "tiny-model", model)
    answer("plan", *JOB.split(), "--model", model, "--emit", tmp_path / "emitted")
    assert str(model) in launched_words(tmp_path, tmp_path / "emitted")
    assert not list(tmp_path.rglob("ran"))
    assert answer("check", tmp_path / "emitted" / "launch.sh")["model"]["name"] == str(model)

    broken = model.rename(tmp_path / "two\nlines")
    assert "control character" in run("plan", *JOB.split(), "--model", broken, "--emit", tmp_path / "other").stderr


@pytest.mark.parametrize("flags", ["--checkpointing 3", "--loss chunked", "--stack torch"])
def test_what_trainer_has_no_option_for_is_refused(tmp_path, flags):
    done = run("plan", *JOB.split(), *flags.split(), "--emit", tmp_path / "emitted")
    assert (done.returncode, done.stderr[:18], list(tmp_path.iterdir())) == (2, "headroom: --emit: ", [])
