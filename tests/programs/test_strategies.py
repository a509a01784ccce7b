import itertools
import json

import pytest
import torch

from reference import pytorch
from reference.pytorch import Recipe, train_with_headroom, train_with_pytorch, worst_errors
from reference.runs import read_metrics, write_lines
from reference.tiny_models import FAMILIES

TOLERANCE = 1e-4

# Between them: with and without each of offload, accumulation, checkpointing, chunking and prefetch.
VARIANTS = {
    "plain": "--offload none --grad-accum 1 --checkpointing none --loss plain",
    "accumulated": "--offload none --micro-batch 1 --checkpointing 2 --loss chunked --set prefetch_depth=1",
    "offloaded": "--offload optimizer --micro-batch 2 --checkpointing full --loss chunked",
}
CASES = [(1, "none"), *itertools.product([1, 2, 3], ["ddp", "zero1", "zero2", "zero3"])]


def flags_for(recipe, ranks, sharding, variant):
    strategy = f"--device cpu --gpus {ranks} --sharding {sharding} {VARIANTS[variant]} --set loss_chunk_tokens=10"
    return recipe.flags() + strategy.split()


@pytest.fixture(scope="module")
def expected(small):
    outcome = train_with_pytorch(small.model, small.samples, Recipe())
    assert min(outcome.grad_norms) > Recipe().max_grad_norm, "clipping should be at work"
    return outcome


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("ranks", "sharding"), CASES)
def test_every_strategy_matches_one_pytorch_process(ranks, sharding, variant, small, expected, tmp_path):
    flags = flags_for(Recipe(), ranks, sharding, variant)
    if variant == "offloaded":
        flags += ["--set", f"prefetch_depth={ranks % 2}"]
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags)
    assert max(worst_errors(actual, expected).values()) < TOLERANCE


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("max_grad_norm", "telltales"), [(1, ["grad_norm"]), (0, ["grad_norm", "weights"])])
def test_gradients_multiplied_by_the_rank_count_would_fail(ranks, max_grad_norm, telltales, small, tmp_path):
    """Clipping hides the scale from the weights, and Adam nearly does."""
    recipe = Recipe(max_grad_norm=max_grad_norm)
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags_for(recipe, ranks, "zero2", "plain"))
    assert max(worst_errors(actual, train_with_pytorch(small.model, small.samples, recipe)).values()) < TOLERANCE
    errors = worst_errors(actual, train_with_pytorch(small.model, small.samples, recipe, gradient_factor=ranks))
    assert all(errors[name] > 10 * TOLERANCE for name in telltales)


@pytest.mark.parametrize(
    ("seed", "case"),
    list(enumerate(itertools.product(["ddp", "zero1", "zero2", "zero3"], ["accumulated", "offloaded"]))),
)
def test_lanes_in_any_order_with_poisoned_buffers_give_the_same_result(seed, case, small, expected, tmp_path):
    flags = [*flags_for(Recipe(), 2, *case), "--set", "prefetch_depth=1"]
    actual = train_with_headroom(
        small.model, small.data, tmp_path / "out", flags, {"HEADROOM_SHUFFLE_LANES": str(seed)}
    )
    assert max(worst_errors(actual, expected).values()) < TOLERANCE


@pytest.mark.parametrize(("family", "schedule"), [("gpt2-untied", "cosine"), ("qwen2", "constant")])
def test_biases_decay_and_warm_up_follow_trainer(family, schedule, small, tmp_path):
    model = pytorch.save_random_model(FAMILIES[family], tmp_path / "model")
    recipe = Recipe(steps=6, schedule=schedule, warmup=2, weight_decay=0.5)
    actual = train_with_headroom(model, small.data, tmp_path / "out", flags_for(recipe, 3, "zero3", "accumulated"))
    assert max(worst_errors(actual, train_with_pytorch(model, small.samples, recipe)).values()) < TOLERANCE


OFFLOADS = {
    "everything": "--offload optimizer,params,activations --checkpointing full",
    "saved activations": "--offload activations --checkpointing 1",
    "parts": "--offload optimizer,params,activations --checkpointing 1 --set optimizer_offload_layers=2 "
    "--set params_offload_layers=1 --set activations_offload_layers=2",
}


@pytest.mark.parametrize(
    ("ranks", "sharding", "offload"),
    [
        (1, "none", "everything"),
        (1, "none", "saved activations"),
        (2, "ddp", "parts"),
        (3, "zero1", "parts"),
        (2, "zero2", "everything"),
        (3, "zero3", "everything"),
        (2, "zero3", "parts"),
    ],
)
def test_offload_matches_with_lanes_in_any_order(ranks, sharding, offload, small, expected, tmp_path):
    flags = flags_for(Recipe(), ranks, sharding, "accumulated") + OFFLOADS[offload].split()
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags, {"HEADROOM_SHUFFLE_LANES": "5"})
    assert max(worst_errors(actual, expected).values()) < TOLERANCE


@pytest.mark.parametrize(("sharding", "offload"), [("zero3", "--offload none"), ("zero1", OFFLOADS["parts"])])
def test_shards_within_groups_of_replicas_match(sharding, offload, small, expected, tmp_path):
    flags = [*flags_for(Recipe(), 4, sharding, "accumulated"), *offload.split(), "--set", "shard_group=2"]
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags)
    assert json.loads((tmp_path / "out" / "plan.json").read_text())["strategy"]["shard_group"] == 2
    assert max(worst_errors(actual, expected).values()) < TOLERANCE


def test_overlap_changes_no_bit(small, tmp_path):
    flags = flags_for(Recipe(), 2, "zero3", "accumulated") + OFFLOADS["parts"].split()
    results = set()
    for name, depth, env in [
        ("serial", 0, {}),
        ("overlapped", 1, {}),
        ("shuffled", 1, {"HEADROOM_SHUFFLE_LANES": "3"}),
    ]:
        train_with_headroom(small.model, small.data, tmp_path / name, [*flags, "--set", f"prefetch_depth={depth}"], env)
        results.add((tmp_path / name / "model.safetensors").read_bytes())
    assert len(results) == 1


def test_packed_samples_do_not_see_each_other(small, tmp_path):
    recipe = Recipe(steps=3, global_batch=len(small.samples))
    flags = [*flags_for(recipe, 2, "zero2", "accumulated"), "--packing", "--seq-len", "64", "--global-batch", "8"]
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags)
    assert max(worst_errors(actual, train_with_pytorch(small.model, small.samples, recipe)).values()) < TOLERANCE


@pytest.mark.parametrize(
    ("precision", "sharding", "variant"),
    [
        ("mixed-bf16", "ddp", "plain"),
        ("mixed-bf16", "zero1", "accumulated"),
        ("mixed-bf16", "zero2", "offloaded"),
        ("mixed-bf16", "zero3", "accumulated"),
        ("mixed-fp16", "zero3", "offloaded"),
        ("pure-bf16", "zero1", "offloaded"),
        ("pure-bf16", "zero3", "plain"),
    ],
)
def test_16_bits_track_fp32_as_closely_as_in_pytorch(precision, sharding, variant, small, expected, tmp_path):
    flags = [*flags_for(Recipe(), 2, sharding, variant), "--precision", precision, "--loss-scale", "256"]
    actual = train_with_headroom(small.model, small.data, tmp_path / "out", flags, {"HEADROOM_SHUFFLE_LANES": "1"})
    dtype = torch.bfloat16 if precision.endswith("bf16") else torch.float16
    model = pytorch.load_model(small.model).to(dtype if precision.startswith("pure") else torch.float32)
    theirs = worst_errors(train_with_pytorch(model, small.samples, Recipe(), dtype), expected)
    for name, error in worst_errors(actual, expected).items():
        assert error < pytorch.BF16_ALLOWANCE * theirs[name], name
    assert f"torch.{json.loads((tmp_path / 'out' / 'config.json').read_text())['dtype']}" == str(dtype)


@pytest.mark.parametrize("optimizer", ["adamw", "lomo"])
def test_an_overflow_on_one_rank_skips_the_update_on_all(optimizer, small, tmp_path):
    """With one sample an update, only rank 0 has a gradient to overflow."""
    data = write_lines(tmp_path / "one.jsonl", small.samples[:1])
    flags = [*flags_for(Recipe(global_batch=1, schedule="constant", optimizer=optimizer), 2, "zero2", "plain")]
    flags += ["--precision", "mixed-fp16"]
    train_with_headroom(small.model, data, tmp_path / "high", [*flags, "--loss-scale", str(2**24), "--steps", "16"])
    metrics = read_metrics(tmp_path / "high")
    skipped = [line for line in metrics if line["skipped"]]
    assert 0 < len(skipped) < 16
    assert [line["loss_scale"] for line in metrics[: len(skipped) + 1]] == [2**24 >> n for n in range(len(skipped) + 1)]
    assert all(line["grad_norm"] is None for line in skipped)

    flags += ["--loss-scale", str(metrics[-1]["loss_scale"]), "--steps", str(16 - len(skipped))]
    train_with_headroom(small.model, data, tmp_path / "low", flags)
    assert (tmp_path / "high/model.safetensors").read_bytes() == (tmp_path / "low/model.safetensors").read_bytes()


def test_shuffling_dropout_and_new_weights_follow_the_seed_and_not_the_plan(small, tmp_path):
    config = FAMILIES["gpt2"] | {"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def outcome(name, seed, *case):
        flags = [flag for flag in flags_for(Recipe(), *case) if flag != "--no-shuffle"]
        return train_with_headroom(tmp_path, small.data, tmp_path / name, [*flags, "--from-scratch", "--seed", seed])

    alone = outcome("alone", "1", 1, "none", "plain")
    assert max(worst_errors(outcome("sharded", "1", 3, "zero3", "offloaded"), alone).values()) < TOLERANCE
    assert worst_errors(outcome("reseeded", "2", 1, "none", "plain"), alone)["weights"] > 0.1


def test_evaluation_is_the_mean_over_all_targets_without_dropout(small, tmp_path):
    model = pytorch.save_random_model(FAMILIES["gpt2"] | {"attn_pdrop": 0.2, "resid_pdrop": 0.2}, tmp_path / "model")
    held_out = pytorch.random_samples(9, 30, 101, seed=1)
    flags = flags_for(Recipe(steps=3), 2, "zero3", "offloaded")
    flags += ["--eval-data", str(write_lines(tmp_path / "eval.jsonl", held_out)), "--eval-every", "2"]
    train_with_headroom(model, small.data, tmp_path / "out", flags)
    metrics = read_metrics(tmp_path / "out")
    assert [line["step"] for line in metrics if "eval_loss" in line] == [2, 3]
    with torch.no_grad():
        loss = pytorch.mean_loss(pytorch.load_model(tmp_path / "out"), held_out).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
