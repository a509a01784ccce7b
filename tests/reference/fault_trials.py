"""Disturbs a run at a seeded moment, finishes it with one command, and compares it with an undisturbed run.

A moment is a delay after the start, an update or the last update, or into a checkpoint or the merge.
"""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reference.runs import BIN, answer, children_of, has_ended, run, write_lines
from reference.tiny_models import FAMILIES

STEPS = 12
MOMENTS = ("start", "update", "checkpoint", "last update", "merge")
FAULTS = (
    "SIGKILL of the launcher",
    "SIGKILL of a rank",
    "SIGTERM or SIGUSR1",
    "Ctrl-C through a closed pipe",
    "TMPDIR and the data removed",
    "the base moved",
    "the base replaced",
    "a limit on file size",
)


@dataclass
class Trial:
    seed: int
    fault: str
    moment: str
    status: int = 0
    problems: list[str] = field(default_factory=list)


def write_inputs(folder: Path) -> None:
    """Writes the data, a base, and another base of the same shape."""
    (folder / "config.json").write_text(json.dumps(FAMILIES["gpt2"] | {"resid_pdrop": 0.1}))
    draw = random.Random(0)
    samples = [{"input_ids": [draw.randrange(101) for _ in range(draw.randint(4, 24))]} for _ in range(14)]
    data = write_lines(folder / "data.jsonl", samples)
    for seed, name in enumerate(("base", "other base")):
        job = ["--model", folder, "--from-scratch", "--data", data, "--steps", 1, "--seed", seed]
        answer("train", *job, "--output", folder / name)


def job_in(folder: Path, merges: bool) -> list[str]:
    flags = f"--resume --gpus 2 --sharding zero3 --global-batch 4 --steps {STEPS} --save-every 5 --lr 0.01"
    inputs = ["--model", str(folder / "base"), "--data", str(folder / "scratch" / "data.jsonl")]
    return [
        "train",
        *inputs,
        "--output",
        str(folder / "out"),
        *flags.split(),
        *(["--tuning", "lora", "--merge"] * merges),
    ]


def copy_inputs(inputs: Path, folder: Path) -> Path:
    shutil.copytree(inputs / "base", folder / "base")
    (folder / "scratch").mkdir()
    shutil.copy(inputs / "data.jsonl", folder / "scratch")
    return folder


def result_in(output: Path) -> tuple[bytes, list[float]] | None:
    if not (output / "config.json").exists():
        return None
    losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    return (output / "model.safetensors").read_bytes(), losses


def updates_in(output: Path) -> int:
    metrics = output / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def await_moment(launcher: subprocess.Popen[bytes], output: Path, moment: str, draw: random.Random) -> None:
    updates = {"start": 0, "last update": STEPS, "merge": STEPS}.get(moment, draw.randint(1, STEPS - 3))
    sign = {"checkpoint": output / "checkpoints" / ".unfinished", "merge": output / "adapter"}.get(moment)
    while launcher.poll() is None and (updates_in(output) < updates or (sign and not sign.exists())):
        time.sleep(0.0002)
    time.sleep(draw.uniform(0, {"start": 0.8, "checkpoint": 0.003, "merge": 0.01}.get(moment, 0.05)))


def disturb(fault: str, launcher: subprocess.Popen[bytes], folder: Path, inputs: Path, draw: random.Random) -> None:
    ranks = children_of(launcher.pid) if launcher.poll() is None and fault.endswith(("rank", "size")) else []
    if fault == "SIGKILL of the launcher":
        launcher.kill()
    elif fault == "SIGKILL of a rank" and ranks:
        os.kill(draw.choice(ranks), signal.SIGKILL)
    elif fault == "SIGTERM or SIGUSR1":
        launcher.send_signal(draw.choice([signal.SIGTERM, signal.SIGUSR1]))
    elif fault == "Ctrl-C through a closed pipe" and launcher.stdout and launcher.poll() is None:
        launcher.stdout.close()
        os.killpg(launcher.pid, signal.SIGINT)
    elif fault == "TMPDIR and the data removed":
        shutil.rmtree(folder / "scratch", ignore_errors=True)
    elif fault == "the base moved":
        (folder / "base").rename(folder / "moved")
    elif fault == "the base replaced":
        Path(shutil.copy(inputs / "other base" / "model.safetensors", folder)).replace(
            folder / "base" / "model.safetensors"
        )
    elif fault == "a limit on file size" and launcher.poll() is None:
        for process in (launcher.pid, *ranks):
            resource.prlimit(process, resource.RLIMIT_FSIZE, (16_000, 16_000))


def run_trial(seed: int, inputs: Path, folder: Path, expected: dict[bool, object]) -> Trial:
    draw = random.Random(seed)
    trial = Trial(seed, FAULTS[seed % len(FAULTS)], MOMENTS[(seed + 1) % len(MOMENTS)])
    merges = trial.moment == "merge" or "base" in trial.fault or draw.random() < 0.5
    if trial.moment == "start" and trial.fault == "the base replaced":
        trial.moment = "update"  # Before the run has read it, another base makes another run, which is no fault.
    job, output = job_in(copy_inputs(inputs, folder), merges), folder / "out"
    env = os.environ | {"TMPDIR": str(folder / "scratch")}
    # `env` undoes the ignoring of SIGINT that a shell's background job would pass on.
    command = ["env", "--default-signal=INT", str(BIN / "headroom"), *job]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as launcher:
        await_moment(launcher, output, trial.moment, draw)
        with suppress(ProcessLookupError):
            disturb(trial.fault, launcher, folder, inputs, draw)
        ranks = children_of(launcher.pid) if launcher.poll() is None else []
        if launcher.stdout and not launcher.stdout.closed:
            launcher.stdout.read()  # It ends when the ranks have ended too.
    while not all(map(has_ended, ranks)):
        time.sleep(0.01)
    trial.status = launcher.returncode

    def expect(holds: bool, problem: str) -> None:
        trial.problems += [] if holds else [problem]

    result = result_in(output)
    expect(result == expected[merges] or (result is None and trial.status != 0), "a false success, or a wrong model")
    expect(trial.status not in (-signal.SIGXFSZ, -signal.SIGPIPE), "it died without a word")
    expect({file.name for file in folder.glob("scratch/*")} <= {"data.jsonl"}, "something was left in TMPDIR")
    # Only a fault that ends a rank may cost updates, and then only those since the last checkpoint.
    is_trained = result is not None or (output / ".unfinished" / "run.json").exists()
    spares_ranks = not trial.fault.startswith(("SIGKILL", "a limit"))
    has_last = (output / "checkpoints" / f"step-{updates_in(output):010}").exists()
    expect(not spares_ranks or updates_in(output) == 0 or is_trained or has_last, "updates were lost")

    for name in ("base", "scratch"):
        shutil.rmtree(folder / name, ignore_errors=True)
    copy_inputs(inputs, folder)
    # Once a run has a plan, the command needs none of its other flags.
    done = run(*(["train", "--output", output, "--resume"] if (output / "plan.json").exists() else job))
    expect(
        done.returncode == 0 and result_in(output) == expected[merges],
        f"one command did not finish: {done.stderr[-300:]}",
    )
    return trial


def run_trials(seeds: range, folder: Path) -> list[Trial]:
    (inputs := folder / "inputs").mkdir()
    write_inputs(inputs)
    expected: dict[bool, object] = {}
    for merges in (False, True):
        undisturbed = copy_inputs(inputs, folder / f"undisturbed-{merges}")
        answer(*job_in(undisturbed, merges))
        expected[merges] = result_in(undisturbed / "out")
    return [run_trial(seed, inputs, folder / f"trial-{seed}", expected) for seed in seeds]
