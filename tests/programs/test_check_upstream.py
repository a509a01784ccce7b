"""What the launchers and libraries really do with a set-up, as their sources have it."""

import pytest

from checking import check, write
from set_ups import JOB, OPTIONS

ZERO2 = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}}
ZERO3_YAML = "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config:\n  zero_stage: 3\n"
NODES = "#SBATCH --nodes=4\n#SBATCH --gpus-per-node=2\n"
ACCELERATE = "accelerate launch --num_processes 8 --use_deepspeed --deepspeed_config_file ds.json"
TORCHRUN = "torchrun --nproc_per_node 8"
UNCOUNTED = JOB[:4]


def checked(folder, before, after="", files=None, job=JOB, options=OPTIONS):
    write(folder, {"run.sh": f"{before} train.py {options} {after}\n", "ds.json": ZERO2} | (files or {}))
    return check(folder, "run.sh", *job)


@pytest.mark.parametrize(
    ("before", "after", "job", "gpus"),
    [
        (f"{NODES}srun torchrun --standalone --nproc_per_node 2", "", UNCOUNTED, 2),
        (f"{NODES}srun torchrun --nnodes 4 --nproc_per_node 2", "", UNCOUNTED, 8),
        ("torchrun --nnodes 2:4 --nproc_per_node 2", "", UNCOUNTED, 4),
        (f"{NODES}srun torchrun --nnodes 1:8 --nproc_per_node 2", "", UNCOUNTED, 8),
        (f"{NODES.replace('=4', '=2-4')}srun python", "--deepspeed ds.json", UNCOUNTED, 4),
        (f"{NODES}deepspeed", "--deepspeed ds.json", UNCOUNTED, 2),
        ("#SBATCH --gres=gpu:a100:2,lscratch:200\ndeepspeed", "--deepspeed ds.json", UNCOUNTED, 2),
        ("#SBATCH --gres=gpu:2\nset -e\n#SBATCH --gpus-per-node=8\ndeepspeed", "--deepspeed ds.json", UNCOUNTED, 2),
        ("deepspeed --exclude localhost:2,3,4", "--deepspeed ds.json", JOB, 5),
        ("python", "--deepspeed ds.json", JOB, 1),
        ("srun python", "--deepspeed ds.json", JOB, 8),
        ("NPROC_PER_NODE=8\ntorchrun", "", JOB, 1),
        ("accelerate launch --num_processes 4 --dynamo_use_dynamic", "", JOB, 4),
    ],
)
def test_processes_are_counted_as_the_launcher_starts_them(before, after, job, gpus, tmp_path):
    assert checked(tmp_path, before, after, job=job)["cluster"]["gpus"] == gpus


def test_accelerate_fills_in_only_what_deepspeeds_file_leaves_to_it(tmp_path):
    assert checked(tmp_path, f"{ACCELERATE} --offload_optimizer_device cpu")["strategy"]["offload"] == []
    files = {"ds.json": {"zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "auto"}}}}
    strategy = checked(tmp_path, f"{ACCELERATE} --zero_stage 1 --offload_optimizer_device cpu", "", files)["strategy"]
    assert (strategy["sharding"], strategy["offload"]) == ("zero1", ["optimizer"])


def test_multi_gpu_passes_over_the_files_type(tmp_path):
    for flag, sharding in (("", "zero3"), ("--multi_gpu", "ddp")):
        result = checked(tmp_path, f"accelerate launch --config_file a.yaml {flag}", "", {"a.yaml": ZERO3_YAML})
        assert result["strategy"]["sharding"] == sharding


def test_deepspeeds_auto_precision_follows_trainers_options_alone(tmp_path):
    options = OPTIONS.replace("--bf16 True", "")
    result = checked(tmp_path, "accelerate launch --mixed_precision bf16", "--deepspeed ds.json", options=options)
    assert result["strategy"]["precision"] == "fp32"
    files = {"ds.json": ZERO2 | {"bf16": {"enabled": True}}}
    result = checked(tmp_path, "deepspeed", "--deepspeed ds.json", files, options=options)
    assert "precision-not-given" in [finding["code"] for finding in result["findings"]]


@pytest.mark.parametrize(
    ("config", "sharding", "offload"),
    [
        ({"offload_params": True}, "fsdp-full", []),
        ({"cpu_offload": True, "reshard_after_forward": False}, "fsdp-grad-op", ["optimizer", "params"]),
    ],
)
def test_trainers_own_fsdp_config_has_its_own_keys(config, sharding, offload, tmp_path):
    strategy = checked(tmp_path, TORCHRUN, "--fsdp full_shard --fsdp_config f.json", {"f.json": config})["strategy"]
    assert (strategy["sharding"], strategy["offload"]) == (sharding, offload)


@pytest.mark.parametrize(
    ("after", "config", "code"),
    [
        ("--deepspeed c.json", ZERO2 | {"amp": {"enabled": False}}, "removed-key"),
        (
            "--deepspeed c.json",
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"pin_memroy": 1}}},
            "unknown-key",
        ),
        (
            "--fsdp full_shard --fsdp_config c.json --gradient_checkpointing",
            {"activation_checkpointing": True},
            "two-checkpointings",
        ),
        ("--fsdp hybrid_shard", {}, "unsupported-sharding"),
    ],
)
def test_what_a_library_refuses_is_named(after, config, code, tmp_path):
    assert code in [finding["code"] for finding in checked(tmp_path, TORCHRUN, after, {"c.json": config})["findings"]]


def test_the_older_allocator_variable_wins(tmp_path):
    both = "PYTORCH_ALLOC_CONF=expandable_segments:False PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert "expandable_segments=true" in checked(tmp_path, f"{both} {TORCHRUN}")["strategy"]["set"]
