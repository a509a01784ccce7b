"""Runs real DDP, FSDP and DeepSpeed jobs on CPU ranks, and prints measured beside predicted memory.

`step` is the peak of the fullest rank's tensors. Offloaded tensors are in the same RAM and cannot be told apart,
so `step` includes them on both sides. `RSS` is the sum of the ranks' peaks, and `RSS growth` is that sum without
what the ranks held after their imports.
"""

import argparse
import json
import tempfile
from pathlib import Path

from reference.runs import Json
from reference.trainer_comparison import Measurements, Pair, PredictionError, Table, predict
from reference.trainer_flags import Job, parse_job
from reference.trainer_job import JobError, make_checkpoint, measure

# 20 million parameters: their training state is several times what the libraries add to RSS as they warm up.
MODEL: Json = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1376,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
}
COMMON_FLAGS = "--device cpu --gpus 2 --seq-len 64 --micro-batch 2 --attention sdpa"

# DeepSpeed's default sizes suit models a hundred times larger. These keep the same proportions.
_BUCKET = "--set reduce_bucket_size=1000000"
_ZERO3 = (
    f"--sharding zero3 {_BUCKET} --set stage3_prefetch_bucket_size=500000 --set sub_group_size=3000000"
    " --set stage3_max_live_parameters=3000000 --set stage3_max_reuse_distance=3000000"
    " --set stage3_param_persistence_threshold=5120"
)
_FSDP1 = "--set fsdp_version=1 --no-save"
_BF16 = "--precision mixed-bf16"
_LORA = "--tuning lora --lora-targets q_proj,v_proj"

GRID = {
    "one process": "--gpus 1",
    "ddp": "--sharding ddp",
    "ddp amp accum checkpointing": "--sharding ddp --precision amp-bf16 --grad-accum 2 --checkpointing full",
    "ddp lora eval": f"--sharding ddp {_LORA} --set eval_samples=16 --set eval_batch=2",
    "fsdp1": f"--sharding fsdp-full {_FSDP1} --set fsdp_prefetch=none",
    "fsdp1 bf16 prefetch": f"--sharding fsdp-full {_FSDP1} {_BF16} --set fsdp_prefetch=backward",
    "fsdp1 grad-op accum": f"--sharding fsdp-grad-op {_FSDP1} --grad-accum 2 --set fsdp_prefetch=none",
    "fsdp1 no-wrap": f"--sharding fsdp-full {_FSDP1} --set fsdp_wrap=none",
    "fsdp1 offload": f"--sharding fsdp-full {_FSDP1} --offload optimizer,params --set fsdp_prefetch=none",
    "fsdp2": "--sharding fsdp-full --set fsdp_version=2",
    "fsdp2 bf16 accum": f"--sharding fsdp-full --set fsdp_version=2 {_BF16} --grad-accum 2 --no-save",
    "fsdp2 grad-op 3 ranks": "--sharding fsdp-grad-op --set fsdp_version=2 --gpus 3 --no-save",
    "fsdp2 lora checkpointing": f"--sharding fsdp-full --set fsdp_version=2 {_LORA} --checkpointing full --no-save",
    "fsdp2 offload": "--sharding fsdp-full --set fsdp_version=2 --offload optimizer,params --no-save",
    "zero1": f"--sharding zero1 {_BF16} {_BUCKET}",
    "zero2": f"--sharding zero2 {_BF16} {_BUCKET}",
    "zero2 fp32 accum": f"--sharding zero2 {_BUCKET} --grad-accum 2 --no-save",
    "zero2 offload": f"--sharding zero2 {_BF16} {_BUCKET} --offload optimizer --no-save",
    "zero3 gathered save": f"{_ZERO3} {_BF16} --set stage3_gather_16bit_weights_on_model_save=true",
    "zero3 default sizes": f"--sharding zero3 {_BF16} --no-save",
    "zero3 no zero.Init": f"{_ZERO3} {_BF16} --set zero_init=false --no-save",
    "zero3 offload optimizer": f"{_ZERO3} {_BF16} --offload optimizer --no-save",
    "zero3 offload both": f"{_ZERO3} {_BF16} --offload optimizer,params --no-save",
}
COLUMNS = ("step", "RSS", "RSS growth")
_STEP_PHASES = ("forward", "loss", "backward", "optimizer")


def _measured_bytes(measured: Json) -> list[int]:
    ranks = measured["ranks"]
    rss_bytes = sum(rank["peak_rss_bytes"] for rank in ranks)
    return [
        max(rank["by_phase"].get(phase, 0) for rank in ranks for phase in _STEP_PHASES),
        rss_bytes,
        rss_bytes - sum(rank["rss_after_imports_bytes"] for rank in ranks),
    ]


def _predicted_bytes(job: Job, predicted: Json) -> list[int]:
    device, host = predicted["gpu"], predicted["host"]
    step_bytes = max(device["by_phase"].get(phase, 0) for phase in _STEP_PHASES)
    if job.offloaded:
        host_tensors = (size for kind, size in host["by_kind"].items() if kind not in ("processes", "cpu_devices"))
        step_bytes += sum(host_tensors) // job.gpus
    growth_bytes = host["peak_bytes"] - host["by_kind"]["processes"]
    return [step_bytes, host["peak_bytes"], growth_bytes]


def compare(names: list[str], measurements: Measurements, folder: Path) -> bool:
    """Prints the table, and returns whether every job was both measured and predicted."""
    (folder / "config.json").write_text(json.dumps(MODEL))
    checkpoint = None
    table = Table(COLUMNS)
    for name in names:
        job = parse_job(["--model", folder / "config.json", *COMMON_FLAGS.split(), *GRID[name].split()])
        if (measured := measurements.find(job)) is None:
            try:
                checkpoint = checkpoint or make_checkpoint(job, folder / "model")
                measured = measure(job, checkpoint)
            except JobError as error:
                table.add_failure(f"{name} did not run", error)
                continue
            measurements.add(job, measured)
        pairs: list[Pair] = [(size, None) for size in _measured_bytes(measured)]
        try:
            pairs = list(zip(_measured_bytes(measured), _predicted_bytes(job, predict(job, measured)), strict=True))
        except PredictionError as error:
            table.add_failure(f"{name} has no prediction", error)
        table.add(name, pairs)
    table.print_summary()
    return table.is_complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measurements", type=Path, help="a file that keeps results; jobs found in it are not rerun")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the jobs with this in their name")
    arguments = parser.parse_args()
    if not (names := [name for name in GRID if arguments.only in name]):
        parser.error(f"--only: the jobs are {', '.join(GRID)}")
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(0 if compare(names, Measurements(arguments.measurements), Path(folder)) else 1)


if __name__ == "__main__":
    main()
