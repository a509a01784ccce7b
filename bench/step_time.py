"""Calibrates cpu ranks, then trains under many plans and compares each update's time with its prediction.

Two of the plans are the search's own choices: with all the memory it wants, and under a cap. Each is compared with the
fastest measured plan that fits as well. It takes about three minutes, on a machine that is otherwise idle.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from reference.runs import Json, answer, read_metrics, write_lines

MOST_MEDIAN_ERROR = 0.10
MOST_EXCESS_OF_CHOICE = 0.05

# No width, length or count of tokens here is one that calibrate times.
CONFIG: Json = {
    "model_type": "llama",
    "vocab_size": 2048,
    "hidden_size": 320,
    "intermediate_size": 864,
    "num_hidden_layers": 4,
    "num_attention_heads": 5,
    "max_position_embeddings": 256,
}
SEQ_LEN = 160
SAMPLES_PER_RANK = 4

# Sharding, offload, checkpointed layers, micro-batch, prefetch depth and attention.
PLANS = [
    ("ddp", "none", 0, 1, 1, "sdpa"),
    ("ddp", "none", 0, 4, 1, "eager"),
    ("ddp", "none", 4, 2, 1, "sdpa"),
    ("zero1", "none", 0, 2, 1, "sdpa"),
    ("zero1", "none", 2, 4, 1, "sdpa"),
    ("zero1", "optimizer", 0, 4, 1, "sdpa"),
    ("zero2", "none", 0, 1, 1, "sdpa"),
    ("zero2", "optimizer", 0, 2, 1, "sdpa"),
    ("zero2", "optimizer", 4, 4, 0, "sdpa"),
    ("zero3", "none", 0, 4, 1, "sdpa"),
    ("zero3", "none", 4, 2, 0, "sdpa"),
    ("zero3", "optimizer", 4, 1, 1, "sdpa"),
]


@dataclass
class Trial:
    file: Path
    predicted: Json
    update_seconds: list[float] = field(default_factory=list)
    predictions_seconds: list[float] = field(default_factory=list)

    @property
    def predicted_seconds(self) -> float:
        return statistics.median(self.predictions_seconds)

    @property
    def measured_seconds(self) -> float:
        return statistics.median(self.update_seconds)

    @property
    def error(self) -> float:
        return self.predicted_seconds / self.measured_seconds - 1

    @property
    def peak_bytes(self) -> int:
        return int(self.predicted["gpu"]["peak_used_bytes"])

    @property
    def name(self) -> str:
        plan = self.predicted["strategy"]
        return (
            f"{plan['sharding']:6}{','.join(plan['offload']) or '-':11}{plan['checkpointing']:>6}"
            f"{plan['micro_batch']:>7}{plan['prefetch_depth']:>10}  {plan['attention']:10}"
        )


def make_trials(folder: Path, job: list[object]) -> tuple[list[Trial], dict[str, tuple[Trial, float]]]:
    """Returns all the trials, and the search's choices among them with the cap on memory of each."""
    trials: list[Trial] = []

    def plan(*flags: object) -> Trial:
        file = folder / f"plan-{len(trials)}.json"
        predicted = answer("plan", *job, *flags, "--out", file)
        for trial in trials:
            if trial.predicted["strategy"] == predicted["strategy"]:
                return trial
        trials.append(Trial(file, predicted))
        return trials[-1]

    for sharding, offload, layers, micro_batch, depth, attention in PLANS:
        plan(
            *("--sharding", sharding, "--offload", offload, "--checkpointing", layers, "--micro-batch", micro_batch),
            *("--set", f"prefetch_depth={depth}", "--attention", attention),
        )
    cap_bytes = int(statistics.median(trial.peak_bytes for trial in trials))
    capped = plan("--gpu-memory", f"{cap_bytes}B")
    return trials, {"with no cap": (plan(), float("inf")), f"within {cap_bytes / 2**20:.0f} MiB": (capped, cap_bytes)}


def measure(folder: Path, trials: list[Trial], samples: int, passes: int, calibrate: list[object]) -> None:
    generator = random.Random(0)
    records = [{"input_ids": generator.choices(range(CONFIG["vocab_size"]), k=SEQ_LEN)} for _ in range(samples)]
    data = write_lines(folder / "data.jsonl", records)
    # Each pass has its own calibration and its own order of plans, so that a slow spell is charged to neither.
    for index in range(passes):
        if index > 0:
            answer(*calibrate)
        for trial in generator.sample(trials, len(trials)):
            trial.predictions_seconds.append(answer("fit", "--plan", trial.file)["speed"]["step_seconds"])
            output = folder / f"{trial.file.stem}-{index}"
            training = ["--data", data, "--output", output, "--steps", 4, "--from-scratch", "--no-save"]
            answer("train", "--plan", trial.file, *training)
            trial.update_seconds += [record["seconds"] for record in read_metrics(output)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--passes", type=int, default=3, help="runs of each plan, of four updates each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, profile = folder / "config.json", folder / "profile.json"
        model.write_text(json.dumps(CONFIG))
        machine: list[object] = ["--device", "cpu", "--gpus", options.ranks]
        calibrate = ["calibrate", *machine, "--out", profile]
        print(json.dumps(answer(*calibrate)["profile"]), file=sys.stderr)
        samples = SAMPLES_PER_RANK * options.ranks
        job = [*machine, "--gpu", profile, "--model", model, "--seq-len", SEQ_LEN, "--global-batch", samples]
        trials, choices = make_trials(folder, job)
        measure(folder, trials, samples, options.passes, calibrate)

    print("shard offload    layers  micro  prefetch  attention    MiB  predicted  measured   error")
    for trial in sorted(trials, key=lambda each: each.measured_seconds):
        print(
            f"{trial.name}{trial.peak_bytes / 2**20:6.0f}{trial.predicted_seconds:9.3f} s"
            f"{trial.measured_seconds:8.3f} s{trial.error:+8.1%}"
        )
    median_error = statistics.median(abs(trial.error) for trial in trials)
    print(f"\nMedian error of {len(trials)} plans: {median_error:.1%} (at most {MOST_MEDIAN_ERROR:.0%})")
    is_met = median_error <= MOST_MEDIAN_ERROR
    for label, (chosen, cap_bytes) in choices.items():
        alternatives = [trial.measured_seconds for trial in trials if trial.peak_bytes <= cap_bytes]
        excess = chosen.measured_seconds / min(alternatives) - 1
        print(
            f"Chosen {label}: {' '.join(chosen.name.split())}, {excess:.1%} slower than the fastest of"
            f" {len(alternatives)} (at most {MOST_EXCESS_OF_CHOICE:.0%})"
        )
        is_met = is_met and excess <= MOST_EXCESS_OF_CHOICE
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
