"""Makes one size of a job ten times the usual, and shows how a command's time and memory grow."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from reference.runs import BIN, ROOT, write_lines

# Start-up hides some growth at the usual size, and caches add some at the larger.
MOST_GROWTH = 15


def cost_of(words: list[object]) -> tuple[float, int]:
    """The least CPU time of three runs, and the peak RSS in KiB as GNU time gives it."""
    costs = []
    for _ in range(3):
        command = ["time", "-q", "-f", "%M", str(BIN / "headroom"), *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            errors = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit(f"{command} failed:\n{errors}")
        costs.append((usage.ru_utime + usage.ru_stime, int(errors.split()[-1])))
    return min(costs)


def growers(folder: Path) -> dict[str, Callable[[int], list[object]]]:
    """Each gives a job's flags for a factor. Memory grows with the job, so that its verdict stays the same."""
    config = json.loads((ROOT / "models" / "presets" / "llama-7b.json").read_text())
    usual: list[object] = ["--model", "llama-7b", "--gpu", "a100-80gb", "--gpus", 8, "--seq-len", 2048]

    def layers(factor: int) -> list[object]:
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 32 * factor}))
        return [*usual, "--model", folder, "--gpu-memory", f"{79 * factor}GiB"]

    return {
        "32 layers": layers,
        "8 GPUs": lambda factor: [*usual, "--gpus", 8 * factor, "--global-batch", 128 * factor],
        "2,048 tokens": lambda factor: [*usual, "--seq-len", 2048 * factor, "--gpu-memory", f"{79 * factor}GiB"],
        "a batch of 128": lambda factor: [*usual, "--global-batch", 128 * factor],
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sharded = "--sharding zero3 --precision mixed-bf16 --micro-batch 1"
        cases = {
            f"{command.split(' --sh')[0]}, {size}": (command.split(), grow)
            for command in (f"fit {sharded}", f"fit --stack native {sharded}", "plan", "plan --stack hf")
            for size, grow in growers(folder).items()
        }

        def records(factor: int) -> list[object]:
            alpaca = json.loads((ROOT / "examples" / "alpaca.json").read_text())
            return ["--data", write_lines(folder / "data.jsonl", alpaca * 100 * factor)]

        def script(factor: int) -> list[object]:
            lines = [f"V{line}=${{V{line - 1}:-1}}" for line in range(200 * factor)]
            launch = "torchrun --nproc_per_node 2 t.py --model_name_or_path gpt2 --model_max_length 512"
            (folder / "launch.sh").write_text("\n".join([*lines, launch]))
            return [folder / "launch.sh"]

        cases["plan, 3,200 records"] = (["plan", "--model", str(ROOT / "examples/tiny-model"), "--gpu", "t4"], records)
        cases["check, 200 lines"] = (["check", "--gpu", "a100-80gb"], script)
        most = 0.0
        print(f"{'At the usual size, and ten times it':42}{'CPU ms':>22}{'peak MiB':>22}")
        for title, (command, grow) in cases.items():
            (seconds, kib), (more_seconds, more_kib) = (cost_of([*command, *grow(factor)]) for factor in (1, 10))
            print(
                f"{title:42}{1e3 * seconds:8.0f}{1e3 * more_seconds:7.0f}{more_seconds / seconds:6.1f}x"
                f"{kib / 1024:8.0f}{more_kib / 1024:7.0f}{more_kib / kib:6.1f}x",
                flush=True,
            )
            most = max(most, more_seconds / seconds, more_kib / kib)
    return 0 if most <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
