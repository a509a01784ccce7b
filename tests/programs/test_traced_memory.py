"""Traces against the built-in descriptions, against whole models on fake tensors, and against a real Trainer."""

import pytest

from reference.fake_trace import TracedJob, trace
from reference.recent_models import RECENT_FAMILIES
from reference.runs import answer
from reference.tiny_models import TRAINER_FAMILIES
from reference.traced_models import TRACED_FAMILIES
from reference.trainer_comparison import predict
from reference.trainer_flags import parse_job
from reference.trainer_job import measure_in_process
from tracing_here import with_trace

FIGURES = ("peak_allocated_bytes", "saved_for_backward_bytes")
BUILT_IN = {family: config | {"model_type": family} for family, config in TRAINER_FAMILIES.items()} | RECENT_FAMILIES
ADAPTED = {"lora_targets": "all-linear"}
CARD = "--gpu a100-80gb --gpus 4 --seq-len 2048 --micro-batch 2"


def figures(result):
    return {name: result["gpu"][name] for name in FIGURES}


def both(folder, env, flags):
    described, traced = (
        answer("fit", "--model", folder, *flags, "--set", f"traced={value}", env=env) for value in ("false", "true")
    )
    assert (described["model"]["traced"], traced["model"]["traced"]) == (False, True)
    assert traced["model"] | {"traced": False} == described["model"]
    return described, traced


@pytest.mark.parametrize("family", BUILT_IN)
def test_each_built_in_description_agrees_with_its_trace(family, tmp_path, subtests):
    env = with_trace(tmp_path, BUILT_IN[family])
    attention = "eager" if family in ("bloom", "gemma2", "gpt_oss") else "sdpa"
    length = 400 if family in RECENT_FAMILIES else 96
    for options in ({}, {"checkpoints": True}, ADAPTED, ADAPTED | {"checkpoints": True}):
        with subtests.test(str(options)):
            described, traced = both(tmp_path, env, TracedJob(6, length, attention=attention, **options).flags())
            assert figures(described) == pytest.approx(figures(traced), rel=0.02)


def test_a_trace_runs_under_every_wrapper_as_the_description_does(tmp_path, subtests):
    config = {"model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000, "dtype": "bfloat16"}
    env = with_trace(tmp_path, config)
    for flags in (
        "--precision amp-bf16 --grad-accum 2",
        "--precision fp32 --attention eager --checkpointing 5 --micro-batch 1",
        "--sharding zero2 --attention flash --offload optimizer",
        "--sharding zero3 --checkpointing full --set use_reentrant=true",
        "--sharding zero3 --offload optimizer,params --tuning lora",
        "--sharding fsdp-full --precision mixed-bf16 --checkpointing selective",
        "--sharding fsdp-full --set fsdp_version=1 --offload activations --checkpointing full",
        "--tuning qlora --lora-targets all-linear --checkpointing full --loss chunked",
        "--tuning lora --modules-to-save embed_tokens,lm_head --set eval_samples=16",
        "--objective dpo --checkpointing full",
        "--objective reward --tuning lora",
        "--objective grpo --tuning lora --checkpointing full",
        "--set packed=flat --set trl=1.20",
    ):
        with subtests.test(flags):
            described, traced = both(tmp_path, env, f"{CARD} {flags}".split())
            assert figures(traced) == pytest.approx(figures(described), rel=0.02)
            assert traced["host"]["peak_bytes"] == pytest.approx(described["host"]["peak_bytes"], rel=0.02)
            assert traced["speed"]["step_seconds"] == pytest.approx(described["speed"]["step_seconds"], rel=0.1)


# While fake tensors are watched, autograd adds gradients out of place, which doubles what a loop over tokens takes.
@pytest.mark.parametrize("family", [family for family in TRACED_FAMILIES if family != "jamba"])
def test_a_trace_gives_the_memory_of_the_whole_model_at_other_shapes(family, tmp_path, subtests):
    config = TRACED_FAMILIES[family]
    env = with_trace(tmp_path, config)
    attention = "eager" if family == "mpt" else "sdpa"
    for job in (TracedJob(7, 333, attention=attention), TracedJob(1, 342, attention=attention, **ADAPTED)):
        with subtests.test(str(job)):
            whole = trace(config, job)
            result = answer("fit", "--model", tmp_path, *job.flags(), env=env)
            model = result["model"]
            assert (model["parameters"], model["trainable_parameters"]) == (
                whole.parameters,
                whole.trainable_parameters,
            )
            assert list(figures(result).values()) == pytest.approx([whole.peak_bytes, whole.saved_bytes], rel=0.02)


@pytest.mark.parametrize("family", ["lfm2", "cohere2", "falcon", "jamba"])
def test_a_trace_is_within_two_percent_of_a_real_trainer(family, tmp_path, monkeypatch, subtests):
    for name, value in with_trace(tmp_path, TRACED_FAMILIES[family]).items():
        monkeypatch.setenv(name, value)
    for flags in (
        "--precision amp-bf16",
        "--precision fp32 --attention eager --checkpointing full --grad-accum 2",
        "--precision pure-bf16 --tuning lora --lora-targets all-linear --checkpointing full --set use_reentrant=true",
    ):
        with subtests.test(flags):
            words = ["--model", tmp_path / "config.json", "--seq-len", 40, "--micro-batch", 4, "--no-save"]
            job = parse_job([*words, *flags.split()])
            measured = measure_in_process(job)
            assert figures(predict(job, measured)) == pytest.approx(
                {name: measured[name] for name in FIGURES}, rel=0.02
            )


def test_experts_that_python_chooses_among_all_get_gradients(tmp_path):
    config = {"model_type": "jetmoe", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config |= {"num_key_value_heads": 4, "kv_channels": 32, "vocab_size": 1000}
    env = with_trace(tmp_path, config)
    words = ["--model", tmp_path / "config.json", "--seq-len", 112, "--micro-batch", 4, "--no-save"]
    job = parse_job([*words, "--precision", "fp32"])
    measured = measure_in_process(job)
    result = answer("fit", "--device", "cpu", *job.flags(), env=env)
    # The trace sends every token to the same experts, which takes more than a real router's choices do.
    assert 1 <= result["gpu"]["peak_allocated_bytes"] / measured["peak_allocated_bytes"] < 1.1


def test_a_subclass_of_linear_is_not_quantised(tmp_path):
    env = with_trace(tmp_path, TRACED_FAMILIES["falcon"])
    flags = f"{CARD} --tuning qlora --precision pure-bf16 --set kbit_upcast=false --lora-rank 1".split()
    result = answer("fit", "--model", tmp_path, *flags, env=env)
    assert result["gpu"]["by_kind"]["weights"] >= 2 * result["model"]["parameters"]
