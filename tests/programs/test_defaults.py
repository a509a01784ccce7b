"""What `train` takes where the user says nothing, and what other stacks and stored plans keep."""

import json

import pytest

from reference.runs import answer, write_lines


def planned(tmp_path, samples, *more):
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": [1, 2, 3]}] * samples)
    answer(
        "plan", "--model", "llama-3.2-1b", "--gpu", "a100-80gb", "--data", data, *more, "--out", tmp_path / "out.json"
    )
    plan = json.loads((tmp_path / "out.json").read_text())
    return plan["strategy"] | plan["training"]


def adapter_of(plan):
    return plan["lora_rank"], plan["lora_alpha"], plan["lora_targets"]


@pytest.mark.parametrize(("samples", "batch"), [(1, 1), (40, 4), (1000, 16), (100_000, 128)])
def test_the_batch_follows_the_data_and_the_rate_the_tuning(samples, batch, tmp_path):
    full, lora = planned(tmp_path, samples), planned(tmp_path, samples, "--tuning", "lora", "--gpus", 2)
    assert [(plan["global_batch"], plan["lr"]) for plan in (full, lora)] == [(batch, 2e-5), (batch, 2e-4)]
    assert adapter_of(lora) == (16, 32, ["all-linear"])


def test_alpha_follows_the_rank(tmp_path):
    assert adapter_of(planned(tmp_path, 40, "--tuning", "lora", "--lora-rank", 64))[:2] == (64, 128)


def test_other_stacks_and_their_jobs_keep_their_own_defaults(tmp_path):
    trainer = planned(tmp_path, 40, "--stack", "hf", "--tuning", "lora")
    (tmp_path / "launch.sh").write_text("python train.py --per_device_train_batch_size 40 --use_peft --max_length 8\n")
    carried = planned(tmp_path, 40, "--from", tmp_path / "launch.sh")
    for plan in (trainer, carried):
        assert (plan["global_batch"], plan["lr"], adapter_of(plan)) == (40, 5e-5, (8, 8, ["q_proj", "v_proj"]))


def test_a_stored_plan_keeps_its_values(tmp_path):
    earlier = "--tuning lora --lora-rank 8 --lora-alpha 8 --lora-targets q_proj,v_proj --lr 5e-5 --global-batch 40"
    stored = planned(tmp_path, 40, *earlier.split())
    assert planned(tmp_path, 40, "--plan", (tmp_path / "out.json").rename(tmp_path / "stored.json")) == stored
