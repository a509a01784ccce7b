"""Times the loading of a 0.5B model in bf16, beside a plain read of its file. Both start with none of it cached."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from reference.runs import answer
from training_speed import preset, write_random_model

ROUNDS = 3


def evict(file: Path) -> None:
    with file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(file: Path) -> float:
    """Into new memory, as any loader must."""
    started = time.perf_counter()
    file.read_bytes()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--device cpu --precision pure-bf16"
        model = write_random_model(preset("qwen2.5-0.5b"), Path(folder), flags)
        file = model / "model.safetensors"
        job = [
            "--model",
            model,
            "--data",
            Path(folder) / "data.jsonl",
            "--no-save",
            "--optimizer",
            "lomo",
            "--steps",
            1,
        ]
        plain, ours = [], []
        for _ in range(ROUNDS):
            evict(file)
            plain.append(read_seconds(file))
            evict(file)
            ours.append(answer("train", *job, *flags.split())["measured"]["load_seconds"])
        for name, seconds in (("a plain read", plain), ("headroom", ours)):
            rates = [file.stat().st_size / each / 1e9 for each in seconds]
            print(f"{name:14}{statistics.median(rates):.2f} GB/s ({min(rates):.2f} to {max(rates):.2f})")


if __name__ == "__main__":
    main()
