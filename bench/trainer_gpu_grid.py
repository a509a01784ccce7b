"""Runs real Trainer jobs on one GPU, and prints measured beside predicted allocated, reserved and used memory.

It needs PyTorch, transformers and peft, and no network. Nothing else may be using the GPU, since `used` is the whole
card's. `--device cpu` rehearses the same jobs on tiny models, where only allocated memory has a meaning.
"""

import argparse
import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reference.runs import ROOT, Json
from reference.trainer_comparison import Measurements, Pair, PredictionError, Table, predict
from reference.trainer_flags import Job, parse_job
from reference.trainer_job import JobError, make_checkpoint, measure

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Case:
    preset: str
    flags: str
    seq_len: int
    micro_batch: int  # On the smallest card that takes the case.
    least_card_gib: int = 14


_LORA = "--tuning lora --lora-rank 16 --lora-targets q_proj,k_proj,v_proj,o_proj"

# Neighbours share a checkpoint. The most telling come first, as time may run out. Saving is slow, so few jobs save.
CASES = [
    Case("qwen2.5-0.5b", "--precision pure-bf16 --no-save", 1024, 2),
    Case("qwen2.5-0.5b", "--precision amp-bf16 --no-save", 512, 1),
    Case("qwen2.5-0.5b", "--precision pure-bf16 --checkpointing full --grad-accum 2 --no-save", 2048, 1),
    Case("qwen2.5-0.5b", f"--precision pure-bf16 {_LORA} --lora-dropout 0.05", 1024, 2),
    Case("smollm2-135m", "--precision fp32 --set padded=false --no-save", 1024, 1),
    Case("smollm2-135m", "--precision amp-fp16 --set optimizer_impl=foreach", 512, 4),
    Case("smollm2-135m", "--precision pure-bf16 --attention eager --no-save", 1024, 2),
    Case("smollm2-135m", "--precision pure-bf16 --set eval_samples=32 --set eval_batch=4 --no-save", 512, 1),
    Case("llama-3.2-1b", "--precision pure-bf16 --set padded=false --no-save", 512, 1),
    Case("llama-3.2-1b", f"--precision pure-bf16 {_LORA} --checkpointing full --no-save", 2048, 1),
    Case("llama-3.2-1b", "--precision pure-bf16 --optimizer adafactor --no-save", 512, 1),
    Case("gpt2", "--precision amp-bf16 --no-save", 1024, 4),
    Case("gpt2", "--precision fp32 --attention eager --optimizer sgd --no-save", 512, 4),
    Case("qwen3-0.6b", "--precision pure-bf16 --set use_cache=true --no-save", 1024, 1),
    Case("llama-3.2-3b", f"--precision pure-bf16 {_LORA} --no-save", 1024, 1, least_card_gib=21),
    Case("llama-3.2-3b", "--precision pure-bf16 --checkpointing full --no-save", 2048, 1, least_card_gib=39),
]
COLUMNS = ("allocated", "reserved", "used")

_LARGEST_BATCH_FACTOR = 4
_REHEARSAL_SEQ_LEN = 64
_TINY_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "n_embd": 128,
    "n_layer": 2,
    "n_head": 4,
    "vocab_size": 1000,
}


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int
    has_bf16: bool


def find_card() -> Card | None:
    """Asks another process, because a CUDA context in this one would count as used memory."""
    program = (
        "import json, torch; card = torch.cuda.get_device_properties(0);"
        "print(json.dumps([card.name, card.total_memory, card.major >= 8]))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False, timeout=120)
    return Card(*json.loads(done.stdout.splitlines()[-1])) if done.returncode == 0 else None


def write_config(preset: str, card: Card | None, folder: Path) -> Path:
    config: Json = json.loads((ROOT / "models" / "presets" / f"{preset}.json").read_text())
    config["torch_dtype"] = "bfloat16"  # As most checkpoints are, and half as much to write and read.
    if card is None:
        config |= {key: size for key, size in _TINY_SIZES.items() if key in config}
    path = folder / f"{preset}.json"
    path.write_text(json.dumps(config))
    return path


def sized_job(case: Case, config: Path, card: Card | None) -> Job:
    """Without a card, it is the rehearsal's job."""
    if card is None:
        flags = f"--device cpu --seq-len {_REHEARSAL_SEQ_LEN} --micro-batch {case.micro_batch} "
        flags += case.flags.replace("fp16", "bf16")
    else:
        batch_factor = min(card.memory_bytes // (case.least_card_gib * GIB), _LARGEST_BATCH_FACTOR)
        flags = f"--device cuda --seq-len {case.seq_len} --micro-batch {case.micro_batch * batch_factor} "
        flags += case.flags if card.has_bf16 else case.flags.replace("bf16", "fp16")
    return parse_job(["--model", config, *flags.split()])


def add_row(table: Table, label: str, job: Job, measured: Json, hardware_flags: list[str]) -> None:
    predicted: Json = {}
    try:
        predicted = predict(job, measured, hardware_flags)["gpu"]
    except PredictionError as error:
        table.add_failure("no prediction", error)
    keys = [f"peak_{column}_bytes" for column in COLUMNS]
    pairs: list[Pair | None] = [(measured[key], predicted.get(key)) if key in measured else None for key in keys]
    table.add(label, pairs)


def compare(card: Card | None, measurements: Measurements, hardware_flags: list[str], deadline: float) -> bool:
    """Prints the table, and returns whether every job was both measured and predicted."""
    cases = [case for case in CASES if card is None or card.memory_bytes >= case.least_card_gib * GIB]
    table = Table(COLUMNS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for preset, group in itertools.groupby(cases, key=lambda case: case.preset):
            config = write_config(preset, card, folder)
            checkpoint = None
            for case in group:
                job = sized_job(case, config, card)
                label = f"{preset} {job.micro_batch}x{job.seq_len} {job.precision} {' '.join(case.flags.split()[2:])}"
                if (measured := measurements.find(job)) is None:
                    try:
                        checkpoint = checkpoint or make_checkpoint(job, folder / "model", _seconds_until(deadline))
                        measured = measure(job, checkpoint, time_limit_seconds=_seconds_until(deadline))
                    except JobError as error:
                        table.add_failure(f"{label} did not run", error)
                        continue
                    measurements.add(job, measured)
                add_row(table, label, job, measured, hardware_flags)
            shutil.rmtree(folder / "model", ignore_errors=True)
    table.print_summary()
    return table.is_complete


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise JobError("no time left")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--gpu", help="the card's name or profile for headroom, if it should not detect it")
    parser.add_argument("--seconds", type=float, default=450, help="the time budget of the whole grid [450]")
    parser.add_argument("--measurements", type=Path, help="a file that keeps one card's results, and spares reruns")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    card = None
    if arguments.device == "cuda":
        if (card := find_card()) is None:
            parser.error("PyTorch finds no GPU; --device cpu rehearses without one")
        least_gib = min(case.least_card_gib for case in CASES)
        if card.memory_bytes < least_gib * GIB:
            parser.error(f"the grid needs a card with {least_gib} GiB")
        print(f"{card.name}, {card.memory_bytes / GIB:.1f} GiB")
    hardware_flags = ["--gpu", arguments.gpu] if arguments.gpu else []
    raise SystemExit(0 if compare(card, Measurements(arguments.measurements), hardware_flags, deadline) else 1)


if __name__ == "__main__":
    main()
