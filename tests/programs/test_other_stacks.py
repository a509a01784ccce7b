"""What `fit` and `plan` say of Trainer, DeepSpeed and FSDP jobs. Expected sizes are worked out here, by hand."""

import json
import random
import shlex

import pytest
import torch
import transformers

from reference.runs import ROOT, run
from reference.tiny_models import TRAINER_FAMILIES

GIB = 2**30
P = 6_738_415_616
LLAMA = "--model llama-7b --gpu a100-80gb --gpus 8 --seq-len 16 --micro-batch 1 --no-save"
OLD = "--set torch=2.0.1 --set transformers=4.32 --set deepspeed=0.10.0"
ZERO3 = "--sharding zero3 --precision mixed-fp16"
LEAN_ZERO3 = f"{ZERO3} --set reduce_bucket_size=0 --set stage3_max_live_parameters=0 --set stage3_max_reuse_distance=0"


def ask(flags, command="fit"):
    done = run(command, *shlex.split(flags), "--json")
    assert done.returncode in (0, 1), done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (result["verdict"] not in ("fits", "tight"))
    return result


def codes(result):
    return {finding["code"] for finding in result["findings"]}


@pytest.mark.parametrize(
    ("flags", "bytes_per_parameter"),
    [
        ("--gpus 1 --precision fp32", 16),
        ("--gpus 1 --precision fp32 --set optimizer_impl=foreach", 20),
        ("--gpus 1 --precision fp32 --set torch=2.0.1", 24),
        ("--gpus 1 --precision pure-bf16", 8),
        ("--gpus 1 --precision pure-bf16 --optimizer sgd", 4),
        ("--gpus 1 --precision pure-bf16 --optimizer paged-adamw", 4),
        ("--gpus 1 --precision pure-bf16 --optimizer adamw-8bit --stack torch", 4 + 2 + 8 / 256),
        ("--gpus 1 --precision pure-bf16 --tuning lora", 2),
        ("--gpus 1 --precision fp32 --set device_map=2", 16 * (P + 2 * 32000 * 4096) / 2 / P),
        ("--precision fp32 --sharding ddp", 20),
        ("--precision fp32 --sharding ddp --set gradient_as_bucket_view=true", 16),
        ("--precision mixed-bf16 --sharding zero2 --set reduce_bucket_size=auto", 2 + 20 / 8),
        (LEAN_ZERO3, (16 + 6) / 8),
        ("--precision mixed-bf16 --sharding fsdp-full", 16 / 8),
        ("--precision mixed-bf16 --sharding fsdp-hybrid --gpus 16 --nodes 4", 16 / 4),
    ],
)
def test_the_update_holds_the_bytes_that_each_parameter_needs(flags, bytes_per_parameter):
    assert ask(f"{LLAMA} {flags}")["gpu"]["by_phase"]["optimizer"] == pytest.approx(bytes_per_parameter * P, rel=0.015)


def test_4_bit_weights_take_their_scales_and_leave_the_embeddings_in_fp32():
    embeddings = 2 * 32000 * 4096
    job = f"{LLAMA} --gpus 1 --precision pure-bf16 --tuning qlora --lora-rank 1"
    for more, bytes_per_value, embedding_bytes in [
        ("", 0.5625, 4),
        ("--set double_quant=true --set kbit_upcast=false", 0.5159, 2),
    ]:
        expected = (P - embeddings) * bytes_per_value + embeddings * embedding_bytes
        assert ask(f"{job} {more}")["gpu"]["by_kind"]["weights"] == pytest.approx(expected, rel=0.01)


def test_offload_needs_as_much_host_ram_on_four_gpus_as_on_eight_and_more_when_pinned():
    def tensor_bytes(flags):
        host = ask(f"{LLAMA} {LEAN_ZERO3} --offload optimizer,params --set sub_group_size=1e8 {flags}")["host"]
        return host["peak_bytes"] - host["by_kind"]["processes"]

    pinned = tensor_bytes("--set pin_memory=true")
    assert pinned == pytest.approx(tensor_bytes("--set pin_memory=true --gpus 4"), rel=0.02)
    assert 20 * P < tensor_bytes("--set pin_memory=false") < pinned < 29 * P
    assert tensor_bytes("--set pin_memory=true --set offload_device=nvme") < pinned / 2


def test_zero_3_without_zero_init_keeps_gathered_weights_only_in_older_versions():
    def forward_bytes(flags):
        return ask(f"{LLAMA} {LEAN_ZERO3} {flags}")["gpu"]["by_phase"]["loss"]

    usual, sharded_state = forward_bytes(""), 16 * P / 8
    older = forward_bytes("--set zero_init=false --set deepspeed=0.19.3")
    assert older - sharded_state == pytest.approx(2 * P, rel=0.04)
    assert forward_bytes("--set zero_init=false --set deepspeed=0.19.4") == pytest.approx(usual, rel=0.01)


def test_grouped_keys_without_a_mask_fall_to_the_math_kernel_on_a_v100():
    job = "--model llama-3.2-1b --seq-len 2048 --micro-batch 1 --precision amp-fp16 --set padded=false"
    volta, ampere = ask(f"{job} --gpu v100-32gb"), ask(f"{job} --gpu a100-40gb")
    scores = 16 * 32 * 2048 * 2048 * 4
    extra = volta["gpu"]["saved_for_backward_bytes"] - ampere["gpu"]["saved_for_backward_bytes"]
    assert scores < extra < 1.1 * scores
    assert "attention-scores" in codes(volta) - codes(ampere)


FAILURES = [
    ("--precision amp-bf16", "gpu-oom", "backward", "replicated-model"),
    ("--precision fp32 --gpu a100-40gb --sharding fsdp-full --set fsdp_wrap=none", "gpu-oom", "forward", "no-wrap"),
    (f"{ZERO3} {OLD} --model llama-65b --set zero_init=false", "gpu-oom", "load", "zero-init-off"),
    (f"{ZERO3} --gpu v100-32gb --seq-len 2048 --attention eager", "gpu-oom", "forward", "no-checkpointing"),
    (f"--precision mixed-bf16 --sharding fsdp-full {OLD} --host-ram 200GiB", "host-oom", "load", "load-on-every-rank"),
    (
        "--precision mixed-bf16 --sharding fsdp-full --gpu rtx-3090 --grad-accum 4",
        "gpu-oom",
        "backward",
        "fsdp-no-sync",
    ),
    (f"{ZERO3} --seq-len 512 --set eval_samples=2000", "gpu-oom", "eval", "eval-logits"),
    (
        "--model qwen3-0.6b --gpus 1 --gpu rtx-3090 --seq-len 4096 --micro-batch 4 --checkpointing full",
        "gpu-oom",
        "forward",
        "large-logits",
    ),
]


@pytest.mark.parametrize(("flags", "verdict", "phase", "code"), FAILURES)
def test_a_failure_is_placed_and_its_cause_costed_and_every_change_offered_fits(flags, verdict, phase, code):
    result = ask(f"{LLAMA} {flags}")
    assert (result["verdict"], result["phase"]) == (verdict, phase)
    finding = next(each for each in result["findings"] if each["code"] == code)
    assert finding["gpu_bytes" if verdict == "gpu-oom" else "host_bytes"] > GIB
    assert result["changes"]
    for change in result["changes"]:
        changed = ask(f"{LLAMA} {flags} {change['flags']}")
        assert (changed["verdict"], changed["gpu"]["peak_used_bytes"]) == ("fits", change["gpu_peak_used_bytes"])


def test_a_job_that_trains_can_still_fail_when_it_saves():
    job = LLAMA.replace("--no-save", "--precision mixed-bf16 --sharding fsdp-full --host-ram 64GiB")
    result = ask(job)
    assert (result["verdict"], result["phase"], result["findings"][0]["code"]) == ("host-oom", "save", "save-gather")
    assert ask(f"{job} --no-save")["verdict"] == "fits"


def test_no_change_is_offered_that_a_v100_cannot_run():
    result = ask(f"{LLAMA} --gpu v100-16gb --seq-len 2048 --precision fp32 --attention eager")
    offered = " ".join([change["flags"] for change in result["changes"]] + [each["fix"] for each in result["findings"]])
    assert "--sharding" in offered
    assert "flash" not in offered
    assert "bf16" not in offered


@pytest.mark.parametrize(
    ("flags", "verdict", "code"),
    [
        ("--gpu v100-32gb --precision amp-bf16", "invalid", "unsupported-dtype"),
        ("--gpu t4 --attention flash", "invalid", "unsupported-attention"),
        ("--sharding zero2 --offload params", "invalid", "unsupported-offload"),
        ("--sharding ddp --optimizer lomo", "invalid", "unsupported-optimizer"),
        ("--precision pure-fp16 --set autocast=true", "invalid", "loss-scale"),
        ("--grad-accum 2 --global-batch 100", "invalid", "batch-mismatch"),
        ("--set device_map=4", "invalid", "device-map"),
        ("--gpus 1 --set device_map=4", "fits", "device-map"),
        ("--precision fp32 --sharding fsdp-full --seq-len 1024", "fits", "fp32-arithmetic"),
        ("--sharding none --tuning lora", "fits", "unused-gpus"),
        (f"{ZERO3} --offload optimizer", "fits", "needless-offload"),
        (f"{ZERO3} --set reduce_bucket_size=1e2", "fits", "tiny-buckets"),
        (f"{ZERO3} {OLD} --attention flash", "fits", "newer-than-library"),
        (f"{ZERO3} --seq-len 4096", "fits", "long-sequence"),
    ],
)
def test_what_is_ruled_out_or_wasteful_is_named(flags, verdict, code):
    result = ask(f"{LLAMA} {flags}")
    assert result["verdict"] == verdict
    assert code in codes(result)


def test_a_sound_job_has_no_findings():
    assert ask(f"{LLAMA} {ZERO3} --checkpointing full")["findings"] == []


@pytest.mark.parametrize(("dimension", "flag"), [("batch", "--micro-batch"), ("seq-len", "--seq-len")])
@pytest.mark.parametrize("stack", ["hf", "native"])
def test_the_largest_that_fits_does_and_one_more_does_not(stack, dimension, flag):
    job = f"--stack {stack} --model qwen3-0.6b --gpu rtx-3090 --seq-len 512 --micro-batch 2 --grad-accum 1"
    largest = ask(f"{job} --max {dimension}")["max"]["value"]
    assert ask(f"{job} {flag} {largest}")["verdict"] == "fits"
    assert ask(f"{job} {flag} {largest + 1}")["verdict"] != "fits"


def test_two_set_ups_are_shown_side_by_side():
    job = f"{LLAMA} {ZERO3} --gpu v100-32gb --seq-len 2048 --attention eager"
    other = "--checkpointing full --micro-batch 2"
    both = ask(f"{job} --compare '{other}'")
    assert both.pop("compare") == ask(f"{job} {other}")
    assert both == ask(job)
    lines = run("fit", *job.split(), "--compare", other).stdout.splitlines()
    assert (lines[0][:15], lines[1][:7]) == ("A  Does not fit", "B  Fits")
    assert next(line for line in lines if "activations" in line).split()[-2].startswith("-33")


def test_a_plan_for_trainer_fits_and_opens_again(tmp_path):
    job = "--stack hf --model llama-13b --gpu a100-40gb --gpus 8 --seq-len 1024 --tuning lora --set transformers=4.48"
    planned = ask(f"{job} --out {tmp_path / 'plan.json'}", "plan")
    loaded = ask(f"--plan {tmp_path / 'plan.json'}")
    assert planned["verdict"] == "fits"
    assert all(loaded[key] == planned[key] for key in ("stack", "strategy", "gpu", "host"))
    assert "`train` runs the native stack" in run("train", "--plan", tmp_path / "plan.json", "--device", "dry").stderr


def count_with_transformers(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def test_gemma_3_with_its_vision_tower_has_transformers_count(tmp_path):
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=TRAINER_FAMILIES["gemma3_text"], vision_config=vision | {"vision_use_head": False}
    )
    config.save_pretrained(tmp_path)
    assert ask(f"{LLAMA} --model {tmp_path}")["model"]["parameters"] == count_with_transformers(config)


def test_an_untraced_decoder_is_approximate_and_counted_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADROOM_PYTHON", str(tmp_path / "none"))
    model = transformers.AutoModelForCausalLM.from_config(transformers.Starcoder2Config(**TRAINER_FAMILIES["llama"]))
    model.save_pretrained(tmp_path)
    done = run("fit", *LLAMA.split(), "--model", tmp_path)
    assert (done.returncode, done.stdout[:8]) == (5, "Unknown:")
    assert "--without family" in " ".join(done.stdout.split())
    result = ask(f"{LLAMA} --model {tmp_path} --without family")
    assert (result["model"]["approximate"], result["model"]["parameters"]) == (True, model.num_parameters())
    assert (result["verdict"], result["not_modelled"]) == ("fits", [])
    assert "native stack cannot train" in run("plan", *LLAMA.split(), "--model", tmp_path).stderr
    (tmp_path / "model.safetensors").unlink()
    assert ask(f"{LLAMA} --model {tmp_path} --without family")["model"]["parameters"] >= model.num_parameters()


def test_what_is_not_a_decoder_is_refused(tmp_path):
    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path)
    done = run("fit", *LLAMA.split(), "--model", tmp_path)
    assert done.returncode == 2
    assert "names no causal language model" in done.stderr


def test_every_setting_is_in_the_manual():
    keys = run("fit", *LLAMA.split(), "--set", "?=1").stderr.strip().partition("it has ")[2].split(", ")
    manual = (ROOT / "docs" / "reference.md").read_text()
    assert len(keys) > 40
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_any_mix_of_choices_gets_an_answer_that_adds_up(tmp_path):
    draw = random.Random(5)
    options = {
        "--precision": "fp32 amp-bf16 amp-fp16 mixed-bf16 mixed-fp16 pure-bf16 pure-fp16",
        "--sharding": "none ddp zero1 zero2 zero3 fsdp-full fsdp-grad-op fsdp-hybrid",
        "--offload": "none none optimizer optimizer,params activations",
        "--checkpointing": "none selective full 1",
        "--attention": "eager sdpa flash",
        "--loss": "plain chunked fused",
        "--optimizer": "adamw adamw adamw-8bit paged-adamw adafactor sgd lomo adalomo",
        "--tuning": "full lora qlora",
        "--gpus": "1 3 16",
        "--grad-accum": "1 3",
        "--micro-batch": "1 5",
    }
    settings = "transformers=4.28 transformers=4.47 torch=1.9 deepspeed=0.8 fsdp_version=1 fsdp_wrap=none compiled=true"
    settings += (
        " kernels=liger use_reentrant=true expandable_segments=true eval_samples=20 zero_init=false padded=false"
    )
    settings += " fsdp_prefetch=both contiguous_gradients=false overlap_comm=true offload_device=nvme grad_dtype=fp32"
    for _ in range(300):
        family = draw.choice(list(TRAINER_FAMILIES))
        (tmp_path / "config.json").write_text(json.dumps(TRAINER_FAMILIES[family] | {"model_type": family}))
        flags = [f"{flag} {draw.choice(values.split())}" for flag, values in options.items()]
        flags += [f"--set {setting}" for setting in draw.sample(settings.split(), 4)]
        result = ask(f"--model {tmp_path} --gpu a100-40gb --seq-len 50 {' '.join(flags)}")
        gpu, host = result["gpu"], result["host"]
        assert sum(gpu["by_kind"].values()) == max(gpu["by_phase"].values()) == gpu["peak_allocated_bytes"], flags
        assert 0 < gpu["saved_for_backward_bytes"] < gpu["peak_allocated_bytes"] <= gpu["peak_reserved_bytes"], flags
        assert sum(host["by_kind"].values()) == host["peak_bytes"], flags
        assert result["speed"]["step_seconds"] > 0, flags


def test_a_job_that_fits_at_one_length_runs_at_every_shorter_one():
    job = "--model gpt2-medium --gpu a100-40gb --gpus 2 --sharding ddp --precision mixed-bf16 --micro-batch 8"
    job += " --grad-accum 4 --checkpointing full"
    verdicts = {
        size: [ask(f"{job} --gpu-memory {size}MiB --seq-len {length}")["verdict"] for length in (240, 265, 300)]
        for size in (10999, 11900)
    }
    assert verdicts == {10999: ["gpu-oom", "gpu-oom", "tight"], 11900: ["fits"] * 3}
