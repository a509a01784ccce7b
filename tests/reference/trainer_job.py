"""Runs one real transformers Trainer job for three updates, and returns the memory that it took.

It takes the flags of `headroom fit --stack hf`. Weights and tokens are random. The figures are the fullest rank's,
and `ranks` has every rank's. On a CPU, `peak_allocated_bytes` leaves out kernel scratch, Gloo's copies and values
that never go to a GPU; `peak_with_scratch_bytes` counts all that PyTorch allocated.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reference.runs import ROOT, Json
from reference.trainer_flags import Job

TIME_LIMIT_SECONDS = 900.0
_POLL_SECONDS = 0.05


class JobError(RuntimeError):
    """Its first line is the cause, and the end of the process's output follows."""


def measure_in_process(job: Job, dump_folder: Path | None = None) -> Json:
    """Quick, but only for one CPU rank without a wrapper, and its RSS figures include the caller's."""
    if job.sharding != "none" or job.device != "cpu":
        raise ValueError("sharded jobs and GPU jobs need processes of their own")
    # These imports take seconds, which a caller that only starts processes should not pay.
    import transformers

    from reference.trainer_inputs import save_random_checkpoint
    from reference.trainer_rank import measure_rank

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_random_checkpoint(job, Path(folder) / "model")
        return measure_rank(job, checkpoint, Path(folder) / "output", dump_folder)


def make_checkpoint(job: Job, checkpoint: Path, time_limit_seconds: float = TIME_LIMIT_SECONDS) -> Path:
    run_processes(_command("trainer_inputs", job, ["--checkpoint", str(checkpoint)]), [{}], time_limit_seconds)
    return checkpoint


def measure(
    job: Job,
    checkpoint: Path | None = None,
    dump_folder: Path | None = None,
    time_limit_seconds: float = TIME_LIMIT_SECONDS,
) -> Json:
    """Gives each rank a fresh process. Jobs on one model can share a checkpoint from `make_checkpoint`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = checkpoint or make_checkpoint(job, folder / "model")
        words = ["--checkpoint", str(checkpoint), "--folder", name]
        words += ["--dump", str(dump_folder)] if dump_folder else []
        environments = [rank_environment(job, rank) for rank in range(job.gpus)]
        run_processes(_command("trainer_rank", job, words), environments, time_limit_seconds)
        ranks: list[Json] = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(job.gpus)]
    return max(ranks, key=lambda rank: rank["peak_allocated_bytes"]) | {"ranks": ranks}


def rank_environment(job: Job, rank: int) -> dict[str, str]:
    environment: dict[str, str] = {}
    if job.sharding != "none":
        environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(job.gpus))
        environment["MASTER_ADDR"] = "127.0.0.1"
    if job.device == "cpu":
        # glibc returns a real model's large tensors to the system when they are freed. Make it do so for small ones.
        environment |= {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    elif job.sharding == "none":
        # With more in sight, Trainer would take DataParallel.
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if job.uses_deepspeed:
        # DeepSpeed compiles its CPU Adam on first use, with a build tool that pip puts beside Python.
        environment["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return environment


def _command(module: str, job: Job, words: list[str]) -> list[str]:
    return [sys.executable, "-m", f"reference.{module}", *job.flags(), *words]


def run_processes(
    command: list[str], environments: list[dict[str, str]], time_limit_seconds: float = TIME_LIMIT_SECONDS
) -> None:
    """Runs one process for each environment. When one fails, the others would wait for it, so they are ended."""
    common = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONFAULTHANDLER": "1"}
    common["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    deadline = time.monotonic() + time_limit_seconds
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder) / f"{index}.log" for index in range(len(environments))]
        try:
            for environment, log in zip(environments, logs, strict=True):
                with log.open("wb") as output:
                    processes.append(subprocess.Popen(command, env=common | environment, stdout=output, stderr=output))
            while (statuses := [process.poll() for process in processes]) != [0] * len(processes):
                for status, log in zip(statuses, logs, strict=True):
                    if status:
                        raise JobError(_explain(status, log.read_text(errors="replace")))
                if time.monotonic() > deadline:
                    raise JobError(f"stopped after {time_limit_seconds:.0f} s\n{logs[0].read_text()[-3000:]}")
                time.sleep(_POLL_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _explain(status: int, output: str) -> str:
    errors = [line for line in output.splitlines() if "Error: " in line]
    return f"{errors[-1] if errors else f'exit status {status}'}\n{output[-3000:]}"
