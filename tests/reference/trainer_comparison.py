"""What the grids of Trainer jobs share: stored measurements, headroom's predictions, and the table of both."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from reference.runs import Json, run
from reference.trainer_flags import Job

MIB = 2**20

Pair = tuple[int, int | None]  # Bytes measured, and bytes predicted if there is a prediction.


class Measurements:
    """Appends each result to a file of JSON lines, if one is given, so that a job need only run once."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._records: list[Json] = [json.loads(line) for line in lines]

    def find(self, job: Job) -> Json | None:
        identity = _identity(job)
        return next((each["measured"] for each in reversed(self._records) if each["job"] == identity), None)

    def add(self, job: Job, measured: Json) -> None:
        self._records.append({"job": _identity(job), "measured": measured})
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps(self._records[-1]) + "\n")


def _identity(job: Job) -> Json:
    """The config itself stands for the model, whose path may be temporary."""
    flags = dataclasses.replace(job, model="config.json").flags()
    return {"flags": " ".join(flags), "config": json.loads(job.config_path.read_text())}


class PredictionError(RuntimeError):
    pass


def predict(job: Job, measured: Json, hardware_flags: Sequence[str] = ()) -> Json:
    """Asks about the same job, on the library versions that were measured."""
    words = ["fit", "--stack", "hf", *job.flags(), *hardware_flags, "--json"]
    if job.precision.startswith("pure") and "autocast" not in job.settings:
        words += ["--set", "autocast=false"]  # The job passed no --bf16, which headroom would assume.
    for library, version in measured["versions"].items():
        if library in ("torch", "transformers", "deepspeed"):
            words += ["--set", f"{library}={version}"]
    try:
        done = run(*words)
    except OSError as error:
        raise PredictionError(f"cannot run headroom: {error.strerror}") from error
    if done.returncode not in (0, 1):
        raise PredictionError(done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}")
    predicted: Json = json.loads(done.stdout)
    if predicted["verdict"] == "invalid":
        raise PredictionError("headroom says that this job cannot run")
    return predicted


class Table:
    """Prints each row as it comes, since a grid takes minutes."""

    _CELL_WIDTH = 27

    def __init__(self, columns: Sequence[str]) -> None:
        self._errors: dict[str, list[float]] = {column: [] for column in columns}
        self.is_complete = True
        print("MiB measured, MiB predicted, and predicted over measured")
        self._print(columns)

    def add(self, label: str, pairs: Sequence[Pair | None]) -> None:
        cells = []
        for pair, errors in zip(pairs, self._errors.values(), strict=True):
            measured_bytes, predicted_bytes = pair or (0, None)
            if measured_bytes and predicted_bytes is not None:
                errors.append(predicted_bytes / measured_bytes - 1)
                cells.append(f"{measured_bytes / MIB:.1f} {predicted_bytes / MIB:8.1f} {errors[-1]:+7.1%}")
            else:
                cells.append(f"{measured_bytes / MIB:.1f} {'-':>8} {'-':>7}" if pair else "-")
        self._print(cells, label)

    def add_failure(self, label: str, error: Exception) -> None:
        self.is_complete = False
        print(f"  {label}: {str(error).splitlines()[0]}", flush=True)

    def print_summary(self) -> None:
        for label, summarize in (("median", statistics.median), ("worst", max)):
            sizes = [[abs(error) for error in errors] for errors in self._errors.values()]
            self._print([f"{summarize(each):.1%}" if each else "-" for each in sizes], f"{label} absolute error")

    def _print(self, cells: Sequence[str], label: str = "") -> None:
        print("".join(cell.rjust(self._CELL_WIDTH) for cell in cells) + f"  {label}".rstrip(), flush=True)
