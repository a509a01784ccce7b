import json
import re
import shlex

import pytest

from reference.runs import BIN, ROOT, answer, run

JOB = ["--model", "llama-7b", "--gpu", "a100-80gb", "--gpus", 8, "--seq-len", 2048]
FIT = ["fit", "--stack", "native"]


def test_the_text_gives_the_verdict_then_bars_then_causes_and_changes():
    done = run(*FIT, *JOB)
    assert done.returncode == 1
    assert done.stdout.startswith("Does not fit: each GPU needs")
    parts = [
        "Each GPU",
        "weights",
        "█",
        "optimizer",
        "Host",
        "stack native",
        "whole copy",
        "What would help",
        "--sharding zero",
    ]
    assert re.search(".*".join(parts), done.stdout, re.DOTALL)
    assert "\x1b" not in done.stdout


def test_the_json_has_the_promised_keys_and_adds_up():
    result = answer(*FIT, *JOB, status=1)
    assert (result["schema"], result["stack"], result["verdict"], result["phase"]) == (1, "native", "gpu-oom", "load")
    assert result["model"]["parameters"] == result["model"]["trainable_parameters"] == 6_738_415_616
    gpu, host = result["gpu"], result["host"]
    assert sum(gpu["by_kind"].values()) == max(gpu["by_phase"].values()) == gpu["peak_allocated_bytes"]
    assert (
        gpu["saved_for_backward_bytes"]
        < gpu["peak_allocated_bytes"]
        <= gpu["peak_reserved_bytes"]
        < gpu["peak_used_bytes"]
    )
    assert sum(host["by_kind"].values()) == max(host["by_phase"].values()) == host["peak_bytes"]
    assert host["capacity_bytes"] is None
    assert result["speed"]["tokens_per_second_per_gpu"] == pytest.approx(
        128 * 2048 / 8 / result["speed"]["step_seconds"]
    )
    assert result["findings"][0]["code"] == "replicated-model"
    assert "--global-batch 128" in result["assumptions"]


@pytest.mark.parametrize(
    ("command", "more"),
    [
        (FIT, ""),
        (FIT, "--sharding zero3 --micro-batch 16 --grad-accum 2 --loss plain --attention eager"),
        (FIT, "--sharding zero3 --offload optimizer --host-ram 64GiB"),
        (["plan"], "--model llama-65b --host-ram 256GiB"),
        (["plan"], "--gpu rtx-3090 --gpus 2 --seq-len 262144"),
        (FIT, "--gpu v100-16gb --sharding zero3 --set optimizer_offload_layers=3 --set shard_group=4"),
    ],
)
def test_every_suggested_change_does_what_it_says(command, more):
    job = [*JOB, *more.split()]
    changes = answer(*command, *job, status=1)["changes"]
    assert any(change["verdict"] == "fits" for change in changes)
    for change in changes:
        result = answer(*command, *job, *change["flags"].split(), status=change["verdict"].endswith("oom"))
        assert result["verdict"] == change["verdict"], change
        if command == FIT:
            assert result["gpu"]["peak_used_bytes"] == change["gpu_peak_used_bytes"]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--gpu v100-32gb --precision mixed-bf16", "unsupported-dtype"),
        ("--gpu v100-32gb --attention flash", "unsupported-attention"),
        ("--sharding none --tp 1 --pp 1", "unused-gpus"),
        ("--micro-batch 2 --grad-accum 2 --global-batch 512", "batch-mismatch"),
        ("--micro-batch 64 --global-batch 8", "batch-mismatch"),
        ("--grad-accum 1000 --global-batch 8", "batch-mismatch"),
        ("--model gpt2", "long-sequence"),
        ("--optimizer lomo --micro-batch 2 --grad-accum 2", "unsupported-optimizer"),
    ],
)
def test_what_cannot_run_is_invalid_for_fit_and_plan(flags, code):
    for command in (FIT, ["plan"]):
        result = answer(*command, *JOB, *flags.split(), status=1)
        assert (result["verdict"], result["findings"][0]["code"]) == ("invalid", code)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model lama-7b", "did you mean 'llama-7b'"),
        ("--gpu h100", "could be any of h100-80gb, h100-80gb-pcie"),
        ("--model no/folder", "is not a path here"),
        ("--seq_len 5", "did you mean '--seq-len'"),
        ("--set prefetch_dept=1", "did you mean 'prefetch_depth'"),
        ("--seq-len 0", "--seq-len: '0' must be"),
        ("--gpus 2.5", "--gpus: '2.5' must be a whole number"),
        ("--gpu-memory 80", "--gpu-memory: '80' is not a size"),
        ("--nodes 3", "--nodes: 8 GPUs do not divide"),
        ("--checkpointing 33", "the model's 32"),
        ("--optimizer adamw-4bit", "--optimizer: 'adamw-4bit' is not supported"),
        ("--allow anything", "--allow: 'anything'"),
        ("--margin 100%", "--margin: '100%' must be"),
        ("--set shard_group=3", "does not divide the 8 GPUs"),
        ("--stack megatorn", "did you mean 'megatron'"),
        ("--loss fused", "--loss: 'fused' is not supported by the native stack"),
        ("--stack torch --sharding zero2", "--sharding: 'zero2' is not supported by the torch stack"),
        ("--stack hf --set zero_int=true", "did you mean 'zero_init'"),
        ("--stack hf --set torch=new", "--set torch: 'new' must be a version"),
        ("--stack hf --set reduce_bucket_size=1.5", "must be auto or a whole number"),
        ("--stack hf --lora-rank 4", "need --tuning lora"),
        ("--stack hf --tuning lora --lora-targets q_proj,vproj", "no linear layer 'vproj'"),
        ("--micro-batch 1000000", "the most is"),
        ("--out /dev/null/plan.json", "--out"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(flags, message):
    done = run("plan", *JOB, *flags.split(), "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_fit_asks_about_trainer_and_plan_about_the_native_stack():
    assert answer("fit", *JOB, status=1)["stack"] == "hf"
    assert answer("plan", *JOB)["stack"] == "native"


def test_the_nearest_ways_out_are_the_nearest():
    job = ["plan", *JOB, "--gpu", "v100-16gb", "--gpus", 2, "--host-ram", "32GiB"]
    ways = [change["flags"].split() for change in answer(*job, status=1)["changes"]]
    assert {"--host-ram", "--gpus", "lora", "lomo"} <= {word for way in ways for word in way}
    ram_gib, gpus = (next(way[1] for way in ways if way[0] == flag) for flag in ("--host-ram", "--gpus"))
    fewer_gpus = int(gpus) - (1 if int(gpus) <= 8 else 8)
    for less in (["--host-ram", f"{int(ram_gib[:-3]) - 1}GiB"], ["--gpus", fewer_gpus]):
        assert json.loads(run(*job, *less, "--json").stdout)["verdict"] != "fits"

    job = ["plan", *JOB, "--gpu", "rtx-3090", "--gpus", 2, "--seq-len", 400_000]
    longest = next(
        int(change["flags"].split()[1])
        for change in answer(*job, status=1)["changes"]
        if "--seq-len" in change["flags"]
    )
    assert [answer(*job, "--seq-len", tokens)["verdict"] for tokens in (longest, longest + 64)] == ["fits", "tight"]


@pytest.mark.parametrize("stack", ["native", "hf"])
def test_a_plan_shows_its_rivals_and_each_does_what_it_says(stack):
    job = [*JOB, "--stack", stack, "--gpu", "a100-40gb", "--precision", "mixed-bf16"]
    best = answer("plan", *job)
    text = run("plan", *job).stdout
    assert re.search("Why this plan.*Next best", text, re.DOTALL)
    own_flags = re.search(r"^(?:Plan|Set-up) +(.*?)^(?:Needs|Speed)", text, re.DOTALL | re.MULTILINE)[1].split()
    seconds = [
        alternative["step_seconds"]
        for alternative in (best["faster_but_too_large"], best["speed"], *best["alternatives"])
    ]
    assert len(seconds) > 2
    assert seconds == sorted(seconds)
    for alternative in best["alternatives"]:
        result = answer("fit", *job, *own_flags, *alternative["flags"].split())
        assert result["speed"]["step_seconds"] == alternative["step_seconds"]
        assert result["gpu"]["peak_allocated_bytes"] < 0.8 * best["gpu"]["peak_allocated_bytes"]


@pytest.mark.parametrize("flags", ["", "--precision mixed-bf16", "--gpu v100-32gb", "--sharding fsdp-full"])
@pytest.mark.parametrize("model", ["llama-3.2-1b", "llama-7b"])
def test_a_plan_for_trainer_keeps_a_master_in_fp32(model, flags):
    strategy = answer("plan", *JOB, "--stack", "hf", "--model", model, *flags.split())["strategy"]
    assert strategy["precision"].split("-")[0] == ("amp" if strategy["sharding"] == "ddp" else "mixed")


def test_the_margin_is_left_free():
    for margin, spare_bytes in [("30GiB", 30 << 30), ("50%", 39 << 30)]:
        gpu = answer("plan", *JOB, "--margin", margin)["gpu"]
        assert gpu["capacity_bytes"] - gpu["peak_used_bytes"] > spare_bytes
    assert answer(*FIT, *JOB, "--sharding", "zero3", "--margin", "70GiB")["verdict"] == "tight"


def test_the_mathematics_changes_only_as_allowed():
    job = ["plan", *JOB, "--gpu", "v100-16gb", "--gpus", 2, "--host-ram", "32GiB"]
    usual = answer(*job, status=1)["strategy"]
    kept = ["tuning", "optimizer", "precision", "global_batch", "seq_len"]
    assert [usual[key] for key in kept] == ["full", "adamw", "mixed-fp16", 128, 2048]
    for allowed in ("tuning", "optimizer,precision,global-batch"):
        result = answer(*job, "--allow", allowed)
        changed = {key.replace("_", "-") for key in kept if result["strategy"][key] != usual[key]}
        assert changed
        assert changed <= set(allowed.split(","))
        assert any("--allow" in note for note in result["assumptions"])
    assert answer("plan", *JOB, "--allow", "seq-len")["strategy"]["seq_len"] == 2048
    assert (
        2048
        < answer("plan", *JOB, "--gpus", 2, "--seq-len", 10**6, "--allow", "seq-len")["strategy"]["seq_len"]
        < 10**6
    )


def test_a_plan_takes_its_lengths_and_its_time_from_the_data(small):
    job = ["plan", "--model", "llama-7b", "--gpu", "a100-80gb", "--gpus", 4, "--global-batch", 4]
    result = answer(*job, "--data", small.data, "--epochs", 2)
    speed = result["speed"]
    assert (result["strategy"]["seq_len"], speed["updates"]) == (24, 8)
    assert 0 < speed["job_seconds"] < 8 * speed["step_seconds"]
    speed = answer(*job, "--seq-len", 1000, "--tokens", "4e6")["speed"]
    assert (speed["updates"], speed["job_seconds"]) == (1000, pytest.approx(1000 * speed["step_seconds"]))


def test_a_plan_is_simulated_again_when_loaded(tmp_path):
    plan = tmp_path / "plan.json"
    planned = answer(
        "plan", *JOB, "--gpus", 16, "--network", "800gbit", "--link", "pcie4", "--host-ram", "1TB", "--out", plan
    )
    loaded = answer("fit", "--plan", plan)
    assert all(loaded[key] == planned[key] for key in ("cluster", "strategy", "gpu", "host", "speed"))
    assert answer("fit", "--plan", plan, "--gpu-memory", "9GB", status=1)["verdict"] == "gpu-oom"
    assert "was made for llama-7b" in run("fit", "--plan", plan, "--model", "llama-13b").stderr


def test_a_plan_of_version_1_still_opens_whole():
    file = ROOT / "tests" / "fixtures" / "plan-v1.json"
    stored = json.loads(file.read_text())
    result = answer("fit", "--plan", file)
    assert stored["strategy"].items() <= result["strategy"].items()
    assert stored["cluster"].items() <= result["cluster"].items()


def test_a_profile_of_version_1_stands_in_for_a_card():
    result = answer("plan", *JOB, "--gpu", ROOT / "tests" / "fixtures" / "gpu-v1.json")
    assert result["gpu"]["capacity_bytes"] == 64 << 30


def test_every_figure_of_every_profile_has_a_source():
    files = list((ROOT / "hw_profiles").glob("*/*.json"))
    assert {gpu["name"] for gpu in answer("gpus")["gpus"]} < {file.stem for file in files}
    names = {"version", "driver_names", "link", "host_link", "network", "has_published_speeds"}
    names |= {"shares_host_memory", "cannot_train"}
    for file in files:
        for key, figure in json.loads(file.read_text()).items():
            assert key in names or figure["source"], (file, key)


def fake_driver(name, major, total_mib, free_mib):
    values = {"NAME": name, "MAJOR": major, "MIB": total_mib, "FREE_MIB": free_mib}
    return {"LD_LIBRARY_PATH": str(BIN.parent / "fake_driver")} | {
        f"FAKE_GPU_{key}": str(value) for key, value in values.items()
    }


def test_the_gpu_left_out_is_this_machines_with_what_is_free_on_it():
    job = ["plan", "--model", "gpt2", "--seq-len", 64]
    result = answer(*job, env=fake_driver("NVIDIA A100-SXM4-80GB", 8, 81050, 30000))
    assert (result["cluster"]["gpu"], result["cluster"]["gpus"], result["gpu"]["capacity_bytes"]) == (
        "a100-80gb",
        2,
        30000 << 20,
    )
    assert result["assumptions"][0].startswith("Other programs")
    assert "this machine has none" in run(*job).stderr


@pytest.mark.parametrize("name", ["Unknown Card", "NVIDIA GeForce RTX 4060 Ti"])
def test_a_card_with_no_profile_gets_one_from_its_driver(name, tmp_path):
    driver = fake_driver(name, 8, 7900, 7900)
    result = answer("plan", "--model", "gpt2", "--seq-len", 64, "--out", tmp_path / "plan.json", env=driver)
    assert (result["cluster"]["gpu"], result["gpu"]["capacity_bytes"]) == (name, 7900 << 20)
    assert any("its rates are estimates" in assumption for assumption in result["assumptions"])
    assert answer("fit", "--plan", tmp_path / "plan.json", env=driver)["gpu"] == result["gpu"]


def test_shared_memory_holds_the_gpus_need_and_the_hosts():
    job = ["fit", "--model", "qwen3-14b", "--seq-len", 2048, "--micro-batch", 1, "--checkpointing", "full"]
    job += ["--precision", "pure-bf16", "--no-save", "--gpu-memory", "115GiB"]
    apart = answer(*job, "--gpu", "h200")
    assert apart["gpu"]["peak_used_bytes"] < 115 << 30 < apart["gpu"]["peak_used_bytes"] + apart["host"]["peak_bytes"]
    assert answer(*job, "--gpu", "dgx-spark", status=1)["verdict"] == "host-oom"


def test_a_card_that_train_cannot_use_says_so():
    job = ["plan", "--model", "gpt2", "--seq-len", 64, "--gpu", "mi300x"]
    assert [finding["code"] for finding in answer(*job)["findings"]] == ["cannot-train"]
    assert answer(*job, "--stack", "hf")["findings"] == []
    untrainable = {gpu["name"] for gpu in answer("gpus")["gpus"] if not gpu["trains"]}
    assert untrainable == {"dgx-spark", "gb200", "gh200", "mi300x"}


def test_train_goes_by_the_real_card_and_tries_it_before_it_looks_for_weights(small):
    train = [
        "train",
        "--model",
        ROOT / "examples" / "tiny-model",
        "--data",
        small.data,
        "--no-save",
        "--gpu",
        "a100-80gb",
    ]
    volta = fake_driver("Some Volta", 7, 16384, 16384)
    refused = run(*train, "--gpu-memory", "80GiB", "--seq-len", 65536, "--attention", "eager", env=volta)
    assert "of its 16.00 GiB" in refused.stdout
    assert "--precision mixed-fp16" in refused.stdout
    done = run(*train, env=volta)
    assert done.returncode == 3
    assert "pip install torch==2.10.0" in done.stderr.splitlines()[-1]


def test_more_gpu_memory_than_the_card_has_is_warned_of():
    assert [finding["code"] for finding in answer("plan", *JOB, "--gpu-memory", "640GB")["findings"]] == [
        "oversized-gpu"
    ]


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--gpu 4090", "--gpu rtx-4090"),
        ("--gpu a100-80g", "--gpu a100-80gb"),
        ("--gpu 'Tesla T4'", "--gpu t4"),
        ("--seq-len 4k", "--seq-len 4096"),
        ("--checkpointing true", "--checkpointing full"),
        ("--tokens 500M", "--tokens 500000000"),
    ],
)
def test_a_value_as_people_type_it_gives_the_plain_ones_answer(typed, plain):
    job = "plan --model smollm2-135m --gpu l4 --seq-len 512"
    assert answer(*shlex.split(f"{job} {typed}")) == answer(*shlex.split(f"{job} {plain}"))


@pytest.mark.parametrize(("typed", "meant"), [("a100", ["a100-40gb", "a100-80gb"]), ("l40", ["l40s"])])
def test_part_of_a_cards_name_lists_the_cards_that_it_may_mean(typed, meant):
    done = run("fit", "--model", "gpt2", "--seq-len", 512, "--gpu", typed)
    assert done.returncode == 2
    assert all(name in done.stderr for name in meant)
