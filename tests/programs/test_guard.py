"""headroom.guard, on real trainers of transformers and TRL."""

import json
import random
import shutil
import sys
import warnings

import accelerate
import datasets
import headroom
import peft
import pytest
import torch
import transformers
import trl
from headroom._live import judge
from headroom._live.files import write_job

from reference import trl_job
from reference.runs import ROOT
from reference.tensor_meter import TensorMeter
from reference.trainer_flags import parse_job
from reference.trainer_job import rank_environment, run_processes

LONGEST = 61


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-name")
    return folder, trl_job._save_model(folder)


def samples(lengths=(20, LONGEST, 33, LONGEST - 1) * 2):
    draw = random.Random(0)
    ids = [[draw.randrange(3, 4096) for _ in range(length)] for length in lengths]
    return [{"input_ids": each, "labels": each, "note": "a private note"} for each in ids]


def options(folder, **more):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return quiet | {"output_dir": str(folder / "out"), "max_steps": 2, "per_device_train_batch_size": 8} | more


def trainer_of(saved, folder, *, kind=transformers.Trainer, change=None, data=None, padding=None, given=None, **more):
    config = transformers.AutoConfig.from_pretrained(saved[0])
    model = transformers.AutoModelForCausalLM.from_config(config)
    return kind(
        model=(change and change(model)) or model,
        args=transformers.TrainingArguments(**options(folder, **more)),
        train_dataset=datasets.Dataset.from_list(samples()) if data is None else data,
        data_collator=transformers.DataCollatorForSeq2Seq(saved[1], **padding or {}),
        **given or {},
    )


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    )


def checkpointed(model):
    model.gradient_checkpointing_enable()


@pytest.mark.parametrize("change", [None, with_lora, checkpointed, lambda model: model.to(torch.bfloat16)])
def test_the_prediction_is_that_of_the_run_which_follows(saved, tmp_path, change):
    with TensorMeter() as meter:
        trainer = trainer_of(saved, tmp_path, change=change)
        answer = headroom.guard(trainer)
        trainer.train()
    assert (answer.verdict, answer.strategy.seq_len, answer.strategy.micro_batch) == ("fits", LONGEST, 8)
    assert answer.gpu.peak_allocated_bytes == pytest.approx(max(span.peak_bytes for span in meter.spans), rel=0.03)


def test_a_job_that_does_not_fit_is_refused_with_its_cause_and_fix(saved, tmp_path):
    trainer = trainer_of(saved, tmp_path, data=samples([2048] * 8))
    with pytest.raises(headroom.JobRefusedError, match=r"(?s)does not fit.*gradient_checkpointing") as refusal:
        headroom.guard(trainer, gpu_memory="1GiB")
    assert refusal.value.answer.verdict == "gpu-oom"
    assert "/tmp" not in str(refusal.value)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("more", "tokens"),
    [
        ({"padding": {"pad_to_multiple_of": 16}}, 64),
        ({"padding": {"padding": "max_length", "max_length": 100}}, 100),
        ({"data": samples([5, 70])}, 70),
        ({"given": {"eval_dataset": {"a": samples([90])}, "compute_metrics": dict}, "eval_strategy": "epoch"}, 90),
    ],
)
def test_the_length_is_the_longest_that_the_collator_gives(saved, tmp_path, more, tokens):
    assert headroom.guard(trainer_of(saved, tmp_path, **more)).strategy.seq_len == tokens


def test_a_stream_is_not_read_and_its_length_is_asked_for(saved, tmp_path):
    trainer = trainer_of(saved, tmp_path, data=datasets.Dataset.from_list(samples()).to_iterable_dataset())
    with pytest.raises(headroom.InputError, match="--seq-len"):
        headroom.guard(trainer)
    assert headroom.guard(trainer, seq_len=128).strategy.seq_len == 128


class OwnTrainer(transformers.Trainer):
    pass


def frozen(model):
    model.model.layers[0].requires_grad_(False)


def patched(model):
    model.model.norm.forward = lambda hidden: hidden


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"kind": OwnTrainer}, "subclass"),
        ({"change": frozen}, "trainable"),
        ({"change": patched}, __name__),
        ({"given": {"optimizer_cls_and_kwargs": (torch.optim.Rprop, {})}}, "optimizer"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
    ],
)
def test_what_is_not_modelled_never_fits_until_the_user_vouches_for_it(saved, tmp_path, more, name):
    trainer = trainer_of(saved, tmp_path, **more)
    with pytest.warns(UserWarning, match=f"without='{name}'"):
        assert headroom.guard(trainer).verdict == "unknown"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "headroom")
        assert headroom.guard(trainer, without=name).verdict == "fits"


def trls_trainer(saved, folder, objective, records=None, more=None, **given):
    config_class, trainer_class = trl_job._classes(objective)
    return trainer_class(
        model=str(saved[0]),
        args=config_class(**options(folder, **more or {})),
        train_dataset=datasets.Dataset.from_list(records or trl_job._records(objective)),
        processing_class=saved[1],
        **given,
    )


@pytest.mark.parametrize("objective", ["sft", "dpo", "reward"])
def test_trls_trainers_are_read_with_their_own_defaults_and_data(saved, tmp_path, objective):
    answer = headroom.guard(trls_trainer(saved, tmp_path, objective), gpu="a100-80gb")
    assert (answer.verdict, answer.framework, answer.strategy.objective) == ("fits", "TRL", objective)
    assert answer.strategy.seq_len == trl_job.PROMPT_TOKENS + trl_job.ANSWER_TOKENS
    assert (answer.strategy.precision, answer.strategy.checkpointing) == ("amp-bf16", 3)
    assert f"trl={trl.__version__.removesuffix('.0')}" in " ".join(answer.strategy.set)


def test_the_record_holds_the_peaks_and_no_data_path_or_secret(saved, tmp_path):
    trainer = trainer_of(saved, tmp_path, hub_token="hf_private", run_name="private run")
    trainer.model.config.id2label = {0: "private label"}
    headroom.guard(trainer)
    answer = headroom.guard(trainer)
    trainer.train()
    text = (tmp_path / "out/headroom-peaks.json").read_text()
    record = json.loads(text)
    assert "private" not in text
    assert "/" not in text
    assert record["predicted"]["gpu"]["peak_allocated_bytes"] == answer.gpu.peak_allocated_bytes
    assert (record["measured"]["steps"], record["measured"]["finished"]) == (2, True)
    assert record["measured"]["process_peak_bytes"] > answer.gpu.peak_allocated_bytes
    # The config is enough to ask about the same model again.
    (tmp_path / "config.json").write_text(json.dumps(record["config"]))
    again = headroom.fit(model=tmp_path / "config.json", gpu="t4", seq_len=64)
    assert again.model.parameters == trainer.model.num_parameters()


@pytest.mark.parametrize("others_gib", [0, 30])
def test_only_other_programs_memory_is_taken_off_the_card(saved, tmp_path, monkeypatch, others_gib):
    total_bytes, own_bytes = 39 * 2**30, 5 * 2**30
    files = write_job(trainer_of(saved, tmp_path), tmp_path)
    flags = {"model": tmp_path / "model", "gpu": "a100-40gb", "gpus": 1, "seq_len": 64}
    alone = headroom.check(*files, **flags).gpu
    free_bytes = total_bytes - own_bytes - (alone.peak_used_bytes - alone.peak_reserved_bytes) - others_gib * 2**30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, total_bytes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: own_bytes)
    assert judge._check_on_this_card(files, flags, "cuda:0").gpu.capacity_bytes == total_bytes - others_gib * 2**30


def test_sharded_trainers_are_read_as_they_really_are_on_every_rank(saved, tmp_path):
    launched = {"ACCELERATE_USE_FSDP": "true", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
    second = launched | {"FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"}
    first = launched | {"FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP", "FSDP_AUTO_WRAP_POLICY": "NO_WRAP"}
    deepspeed = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
    # Each case has the job, what `accelerate launch` would set, and what the guard must find.
    cases = [
        ("--sharding zero3", {}, "zero3", [], set()),
        ("--sharding zero3 --set zero_init=false", {}, "zero3", [], {"zero_init=false"}),
        ("--sharding zero2 --offload optimizer", {}, "zero2", ["optimizer"], set()),
        ("--sharding zero3", deepspeed, "zero3", [], set()),
        ("--sharding ddp", {}, "ddp", [], set()),
        ("--sharding fsdp-grad-op", {}, "fsdp-grad-op", [], {"fsdp_version=2", "fsdp_wrap=layer"}),
        ("--sharding fsdp-full", second, "fsdp-full", ["optimizer", "params"], {"fsdp_version=2", "fsdp_wrap=layer"}),
        ("--sharding fsdp-grad-op", first, "fsdp-grad-op", [], {"fsdp_version=1", "fsdp_wrap=none"}),
    ]
    common = "--device cpu --gpus 2 --seq-len 32"
    shutil.copytree(saved[0], tmp_path / "model")
    (tmp_path / "cases.json").write_text(json.dumps([(f"{common} {flags}", launch) for flags, launch, *_ in cases]))
    job = parse_job(["--model", tmp_path / "model", *f"{common} {cases[0][0]}".split()])
    command = [sys.executable, str(ROOT / "tests/programs/guarded_rank.py"), str(tmp_path)]
    run_processes(command, [rank_environment(job, rank) for rank in range(2)])
    answers, others = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert answers == others
    record = json.loads((tmp_path / "out/headroom-peaks.json").read_text())
    assert (record["strategy"]["sharding"], record["measured"]["finished"]) == ("zero3", True)
    for (*_, sharding, offload, settings), (*found, found_settings) in zip(cases, answers, strict=True):
        assert found == ["fits", 2, sharding, offload]
        assert {each for each in found_settings if each.startswith(("zero_init=f", "fsdp_v", "fsdp_w"))} == settings


def test_a_compiler_that_only_accelerate_turns_on_is_counted(saved, tmp_path, monkeypatch):
    trainer = trainer_of(saved, tmp_path)
    assert "compiled=true" not in headroom.guard(trainer).strategy.set
    monkeypatch.setattr(trainer.accelerator.state.dynamo_plugin, "backend", accelerate.utils.DynamoBackend.INDUCTOR)
    assert "compiled=true" in headroom.guard(trainer).strategy.set


@pytest.mark.parametrize("is_chat", [False, True])
def test_grpos_length_is_its_longest_prompt_with_a_whole_completion(saved, tmp_path, monkeypatch, is_chat):
    monkeypatch.setattr(saved[1], "chat_template", "{% for m in messages %} w2001{{ m.content }}{% endfor %} w2002")
    texts = [" w2500" * count for count in (5, 40, 12)]
    records = [{"prompt": [{"role": "user", "content": text}] if is_chat else text} for text in texts]
    more = {"max_completion_length": 16, "num_generations": 2}
    trainer = trls_trainer(saved, tmp_path, "grpo", records, more, reward_funcs=lambda completions, **_: [])
    answer = headroom.guard(trainer, gpu="a100-80gb")
    assert (answer.verdict, answer.strategy.seq_len) == ("fits", 40 + 2 * is_chat + 16)


@pytest.mark.parametrize("name", ["ref_model", "reward_funcs"])
def test_a_second_model_never_fits_unseen_and_never_hides_a_failure(saved, tmp_path, name):
    if name == "ref_model":
        given = {name: transformers.AutoModelForCausalLM.from_pretrained(saved[0]), "peft_config": peft.LoraConfig()}
    else:
        given = {name: transformers.AutoModelForSequenceClassification.from_pretrained(saved[0], num_labels=1)}
    trainer = trls_trainer(saved, tmp_path, "dpo" if name == "ref_model" else "grpo", **given)
    with pytest.warns(UserWarning, match=f"without='{name}'"):
        assert headroom.guard(trainer, gpu="a100-80gb").verdict == "unknown"
    with pytest.raises(headroom.JobRefusedError):
        headroom.guard(trainer, gpu="a100-80gb", gpu_memory="100MiB")


def test_a_collator_that_joins_the_samples_into_one_row_is_counted(saved, tmp_path):
    with TensorMeter() as meter:
        trainer = trainer_of(saved, tmp_path, data=samples([200] * 16))
        trainer.data_collator = transformers.DataCollatorWithFlattening()
        answer = headroom.guard(trainer)
        trainer.train()
    assert answer.gpu.peak_allocated_bytes == pytest.approx(max(span.peak_bytes for span in meter.spans), rel=0.03)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ],
)
def test_adapters_on_experts_are_counted_after_peft_has_renamed_them(saved, tmp_path, family, targets):
    def mixture(_):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8, "vocab_size": 4096}
        if family == "mixtral":
            del sizes["moe_intermediate_size"]
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **targets))

    trainer = trainer_of(saved, tmp_path, change=mixture)
    answer = headroom.guard(trainer)
    assert (answer.verdict, answer.model.trainable_parameters) == ("fits", trainer.get_num_trainable_parameters())
