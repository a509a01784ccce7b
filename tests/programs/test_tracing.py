"""What a user sees of tracing: the cache, the cases that are `unknown`, the search, and the way to train."""

import json
import math
import random
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from reference.emitted_jobs import launch, logged
from reference.runs import ROOT, answer, run, write_lines
from reference.traced_models import TRACED_FAMILIES
from tracer.sizes import exact_fit
from tracer.steps import Shape
from tracing_here import with_trace

JOB = ["--gpu", "a100-40gb", "--seq-len", 1024, "--micro-batch", 1]
STARCODER = {"model_type": "starcoder2", "architectures": ["Starcoder2ForCausalLM"], "dtype": "bfloat16"}
STARCODER |= {"hidden_size": 4608, "intermediate_size": 18432, "num_hidden_layers": 32, "vocab_size": 49152}
STARCODER |= {"num_attention_heads": 36, "num_key_value_heads": 4, "max_position_embeddings": 16384}


def counting_python(folder):
    """Returns an environment whose Python is the real one, and adds a line to a file each time that it starts."""
    (folder / "libraries").mkdir()
    python = folder / "python"
    python.write_text(f"#!/bin/sh\necho >>'{folder / 'starts'}'\nexec '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)
    return {
        "HEADROOM_PYTHON": str(python),
        "HEADROOM_CACHE": str(folder / "cache"),
        "PYTHONPATH": str(folder / "libraries"),
    }


def unknown(folder, *flags, env):
    return {
        item["name"]: item["message"]
        for item in answer("fit", "--model", folder, *JOB, *flags, status=5, env=env)["not_modelled"]
    }


def test_python_starts_once_for_a_config_and_its_libraries(tmp_path):
    env = counting_python(tmp_path)
    # transformers 4 saved an infinite limit as a bare word.
    config = {"model_type": "mamba2", "num_hidden_layers": 4, "time_step_limit": [0.0, math.inf]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def starts_after(*words):
        result = answer(*words, "--model", tmp_path, *JOB, env=env)
        assert result["model"]["traced"]
        assert not result["model"]["approximate"]
        return len((tmp_path / "starts").read_text())

    assert starts_after("fit") == 1
    assert starts_after("fit", "--tuning", "lora", "--lora-targets", "in_proj", "--seq-len", 777) == 1
    assert starts_after("plan", "--gpus", 2) == 1
    [cached] = (tmp_path / "cache" / "traces").iterdir()
    cached.write_bytes(cached.read_bytes()[:-500])
    assert starts_after("fit") == 2
    (tmp_path / "libraries" / "newly_installed.py").touch()
    assert starts_after("fit") == 3


def test_without_transformers_the_answer_is_unknown_even_where_the_estimate_fails(tmp_path):
    text = STARCODER | {"intermediate_size": [9216, 18432] * 16}
    (tmp_path / "config.json").write_text(
        json.dumps({key: text[key] for key in ("model_type", "architectures")} | {"text_config": text})
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for python, cause in ((tmp_path / "bare/bin/python", "has no torch"), (tmp_path / "none", "cannot be run")):
        env = {"HEADROOM_PYTHON": str(python), "HEADROOM_CACHE": str(tmp_path / "cache")}
        assert cause in unknown(tmp_path, env=env)["family"]
        assert cause in unknown("qwen3-0.6b", "--set", "traced=true", env=env)["traced"]
    assert not (tmp_path / "cache").exists()


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    env = counting_python(tmp_path)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(STARCODER | {"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    for _ in range(2):
        assert "the code that comes with the model is never run" in unknown(tmp_path, env=env)["family"]
    assert not (tmp_path / "ran").exists()
    assert len((tmp_path / "starts").read_text()) == 1


@pytest.fixture(scope="module")
def starcoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starcoder")
    return folder, with_trace(folder, STARCODER)


@pytest.mark.parametrize(
    ("flags", "item"),
    [
        ("--set kernels=liger", "kernels"),
        ("--set compiled=true", "kernels"),
        ("--set unsloth=2026.10", "unsloth"),
        ("--set transformers=4.50", "transformers"),
    ],
)
def test_what_a_trace_cannot_show_is_unknown(starcoder, flags, item):
    folder, env = starcoder
    assert list(unknown(folder, *flags.split(), env=env)) == [item]


def test_advice_and_search_find_plans_that_fit_when_asked_again(starcoder):
    folder, env = starcoder
    job = ["--model", folder, "--gpu", "a100-40gb", "--gpus", 8, "--seq-len", 8192]
    failing = [*job, "--sharding", "zero3", "--micro-batch", 1]
    result = answer("fit", *failing, status=1, env=env)
    assert "no-checkpointing" in {finding["code"] for finding in result["findings"]}
    assert answer("fit", *failing, *result["changes"][0]["flags"].split(), env=env)["verdict"] == "fits"
    plan = answer("plan", *job, "--out", folder / "plan.json", env=env)
    assert (plan["stack"], plan["verdict"], plan["model"]["traced"]) == ("hf", "fits", True)
    assert answer("fit", "--plan", folder / "plan.json", env=env)["gpu"] == plan["gpu"]


def test_a_report_names_the_stack_that_has_the_model(starcoder):
    folder, env = starcoder
    grid = ["--model", folder, "--gpu", "h100-80gb", "--gpus", 8, "--seq-len", 1024, "--stack", "native,hf"]
    native, hf = answer("report", *grid, env=env)["cells"]
    assert (native["verdict"] == "fits", hf["verdict"]) == (False, "fits")


def test_check_reads_a_job_on_a_traced_model(starcoder):
    folder, env = starcoder
    command = f"python train.py --model_name_or_path {folder} --max_length 512 --bf16 True"
    result = answer("check", command, "--gpu", "a100-40gb", "--gpus", 1, status=1, env=env)
    assert (result["verdict"], result["model"]["traced"]) == ("gpu-oom", True)


def test_a_model_that_transformers_cannot_checkpoint_is_never_planned_so(tmp_path):
    env = with_trace(tmp_path, {"model_type": "openai-gpt"})
    job = ["--model", tmp_path, "--gpu", "t4", "--gpu-memory", "4GiB", "--seq-len", 512]
    refused = answer("fit", *job, "--checkpointing", "full", status=1, env=env)
    assert (refused["verdict"], refused["findings"][0]["code"]) == ("invalid", "unsupported-checkpointing")
    assert answer("plan", *job, env=env)["strategy"]["checkpointing"] == 0
    assert answer("fit", *job, "--seq-len", 513, status=1, env=env)["verdict"] == "invalid"


def test_the_emitted_job_trains_a_traced_model(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "tiny-model", tmp_path / "model")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**TRACED_FAMILIES["lfm2"])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    env = with_trace(folder, json.loads((folder / "config.json").read_text()))
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": list(range(5, 37))}] * 12)
    job = ["--model", folder, "--device", "cpu", "--precision", "fp32", "--seq-len", 32, "--data", data]
    job += ["--steps", 3, "--global-batch", 4, "--lr", 1e-3, "--output", tmp_path / "out"]
    assert "--emit FOLDER" in run("train", *job, env=env).stderr
    answer("plan", *job, "--emit", tmp_path / "emitted", env=env)
    done = launch(tmp_path / "emitted")
    assert done.returncode == 0, done.stderr[-3000:]
    losses = logged(tmp_path / "out" / "checkpoint-3", "loss")
    assert losses[-1] < losses[0]


def test_a_fitted_dimension_holds_at_shapes_that_were_not_seen():
    draw = random.Random(0)
    seen = [Shape(2, 512), Shape(3, 768), Shape(5, 1025), Shape(2, 8192)]
    for _ in range(40):
        width, chunk, kept = draw.randint(1, 99), 2 ** draw.randint(1, 8), draw.randint(1100, 8000)
        formula = draw.choice(
            [
                lambda shape, width=width: shape.samples * (shape.length + width),
                lambda shape, width=width: width * shape.samples * shape.length**2,
                lambda shape, chunk=chunk: -(-shape.length // chunk),
                lambda shape, chunk=chunk, width=width: shape.samples * width * chunk * -(-shape.length // chunk),
                lambda shape, kept=kept: min(shape.length, kept),
            ]
        )
        fitted = exact_fit(tuple((shape, formula(shape)) for shape in seen))
        other = Shape(draw.randint(1, 64), draw.randint(2, 100_000))
        assert fitted.at(other) == formula(other)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mamba2", "num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16},
        {"model_type": "phimoe", "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96},
    ],
)
def test_lora_fits_only_with_targets_that_peft_can_train(tmp_path, config):
    config |= {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
    env = with_trace(tmp_path, config)
    job = ["--model", tmp_path, *JOB, "--tuning", "lora"]

    def trained_by_peft(targets):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
        model(input_ids=torch.ones(1, 8, dtype=torch.long))
        return model.get_nb_trainable_parameters()[0]

    with pytest.raises((ValueError, AttributeError), match=r"incompatible|tuple"):
        trained_by_peft("all-linear")
    refused = answer("fit", *job, "--lora-targets", "all-linear", status=1, env=env)
    assert (refused["verdict"], refused["findings"][0]["code"]) == ("invalid", "unsupported-adapter")
    for result in (answer("plan", *job, env=env), answer("fit", *job, *refused["findings"][0]["fix"].split(), env=env)):
        assert result["model"]["trainable_parameters"] == trained_by_peft(result["strategy"]["lora_targets"])
