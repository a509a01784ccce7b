"""Sends SIGKILL to a run at seeded moments, resumes it, and compares its weights with an undisturbed run's.

A moment is a delay after one of: the start, an update, the start of a checkpoint, the last update. The victim is
the launcher or a rank.
"""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from reference.runs import BIN, answer, children_of, has_ended, write_lines
from reference.tiny_models import FAMILIES

STEPS = 12
MOMENTS = ("start", "update", "checkpoint", "end")


def write_job(folder: Path) -> list[str]:
    (folder / "config.json").write_text(json.dumps(FAMILIES["gpt2"] | {"resid_pdrop": 0.1}))
    draw = random.Random(0)
    samples = [{"input_ids": [draw.randrange(101) for _ in range(draw.randint(4, 24))]} for _ in range(14)]
    data = write_lines(folder / "data.jsonl", samples)
    job = f"--from-scratch --resume --gpus 2 --sharding zero3 --global-batch 4 --steps {STEPS} --save-every 2 --lr 0.01"
    return ["train", "--model", str(folder), "--data", str(data), *job.split()]


def result_in(output: Path) -> tuple[bytes, list[float]]:
    losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    return (output / "model.safetensors").read_bytes(), losses


def updates_in(output: Path) -> int:
    metrics = output / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def kill_once(job: list[str], output: Path, seed: int) -> str:
    """Returns what the run was doing, by what it left."""
    draw = random.Random(seed)
    moment = MOMENTS[seed % len(MOMENTS)]
    updates = {"start": 0, "end": STEPS}.get(moment, draw.randint(1, STEPS - 3))
    unfinished = output / "checkpoints" / ".unfinished"
    command = [str(BIN / "headroom"), *job, "--output", str(output)]
    env = os.environ | {"TMPDIR": str(output.parent)}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None and updates_in(output) < updates:
            time.sleep(0.001)
        while launcher.poll() is None and moment == "checkpoint" and not unfinished.exists():
            time.sleep(0.0002)
        time.sleep(draw.uniform(0, {"start": 1.5, "checkpoint": 0.003}.get(moment, 0.03)))
        ranks = children_of(launcher.pid) if launcher.poll() is None else []
        victim = draw.choice([launcher.pid, *ranks])
        if launcher.poll() is None and not has_ended(victim):
            os.kill(victim, signal.SIGKILL)
        was_saving = unfinished.exists()
    while not all(map(has_ended, ranks)):
        time.sleep(0.01)
    if launcher.returncode == 0:
        return "finished"
    if was_saving:
        return "writing a checkpoint"
    return {0: "starting", STEPS: "writing the model"}.get(updates_in(output), "training")


def run_trials(seeds: range, folder: Path) -> Counter[tuple[str, bool]]:
    """Counts the trials by what was killed, and by whether the result was the same."""
    job = write_job(folder)
    answer(*job, "--output", folder / "undisturbed")
    expected = result_in(folder / "undisturbed")
    outcomes: Counter[tuple[str, bool]] = Counter()
    for seed in seeds:
        output = folder / f"killed-{seed}"
        doing = kill_once(job, output, seed)
        answer(*job, "--output", output)
        outcomes[doing, result_in(output) == expected] += 1
    return outcomes
