"""Times `headroom fit` and `headroom plan` as whole processes, beside llm-analysis's command for the same question.

llm-analysis is timed at its fastest: without transformers, which it only needs for Hub models, and without logging.
Give it an environment of its own, once:

    python3 -m venv --without-pip ~/.cache/headroom/venv-llm-analysis
    pip --python ~/.cache/headroom/venv-llm-analysis install --no-deps llm-analysis==0.2.2 fire==0.5.0 six termcolor
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from reference.runs import BIN
from reference.user_cache import cache_folder

MIB = 2**20
LEAST_SPEEDUP = 10
MOST_RSS_BYTES = 30 * MIB
MOST_SLOWDOWN_AT_SCALE = 10

# Both are asked about Llama-2-7B under ZeRO-3 on 8 A100-80GB, in 16 bits, with flash attention and 1 x 2048 tokens.
_FIT = "fit --stack hf --sharding zero3 --precision mixed-bf16 --attention flash --micro-batch 1 --seq-len 2048"
FIT_7B = f"{_FIT} --model llama-2-7b --gpu a100-80gb --gpus 8"
FIT_405B = f"{_FIT} --model llama-3.1-405b --gpu h100-80gb --gpus 4096 --checkpointing full"
PLAN_7B = "plan --model llama-2-7b --gpu a100-80gb --gpus 8 --seq-len 2048"
PLAN_405B = "plan --model llama-3.1-405b --gpu h100-80gb --gpus 4096 --seq-len 2048 --global-batch 4096"
MOST_QUERIES_AT_SCALE = 5
MOST_SEARCH_RSS_BYTES = 200 * MIB
LLM_ANALYSIS_7B = (
    "-m llm_analysis.analysis train --model_name NousResearch_Llama-2-7b-hf --gpu_name a100-sxm-80gb"
    " --total_num_gpus 8 --ds_zero 3 --batch_size_per_gpu 1 --seq_len 2048 --log_level ERROR"
)

Command = list[str]


def parse_arguments(description: str | None, default_rounds: int, least_rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=default_rounds)
    parser.add_argument("--headroom", type=Path, default=BIN / "headroom")
    parser.add_argument("--llm-analysis-python", type=Path, default=cache_folder() / "venv-llm-analysis/bin/python")
    arguments = parser.parse_args()
    if arguments.rounds < least_rounds:
        parser.error(f"--rounds: at least {least_rounds}")
    if not arguments.llm_analysis_python.exists():
        parser.error(f"{arguments.llm_analysis_python} is missing; fit_speed.py --help says how to install it")
    return arguments


def print_targets(targets: dict[str, bool]) -> bool:
    """Returns whether every one is met."""
    for text, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED':8}{text}")
    return all(targets.values())


def wall_seconds(command: Command) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
    return time.perf_counter() - start


def peak_rss_bytes(command: Command, statuses: tuple[int, ...]) -> int:
    """Goes through GNU time, because a child of this interpreter would inherit its peak. Also warms the caches."""
    with tempfile.NamedTemporaryFile("r") as report:
        timed = ["time", "--quiet", "--format=%M", f"--output={report.name}", *command]
        done = subprocess.run(timed, capture_output=True, text=True, check=False)
        if done.returncode not in statuses:
            raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
        return int(report.read()) * 1024


def compare(headroom: Path, llm_analysis_python: Path, rounds: int) -> bool:
    """Prints the table, and returns whether every target is met."""
    small, peer, large = "fit, 7B on 8", "llm-analysis, 7B on 8", "fit, 405B on 4096"
    small_search, large_search = "plan, 7B on 8", "plan, 405B on 4096"
    commands = {
        small: [str(headroom), *FIT_7B.split()],
        peer: [str(llm_analysis_python), *LLM_ANALYSIS_7B.split()],
        large: [str(headroom), *FIT_405B.split()],
        small_search: [str(headroom), *PLAN_7B.split()],
        large_search: [str(headroom), *PLAN_405B.split()],
    }
    # The 7B job has to fit. For 405B, either answer counts.
    rss_bytes = {name: peak_rss_bytes(each, (0, 1) if name == large else (0,)) for name, each in commands.items()}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            seconds[name].append(wall_seconds(command))
    median = {name: statistics.median(each) for name, each in seconds.items()}

    print(f"{rounds} interleaved rounds on {os.cpu_count()} cores, at a load of {os.getloadavg()[0]:.1f}")
    print(f"{'':24}{'least ms':>10}{'median ms':>11}{'most ms':>10}{'peak MiB':>10}")
    for name, each in seconds.items():
        times = f"{min(each) * 1e3:10.1f}{median[name] * 1e3:11.1f}{max(each) * 1e3:10.1f}"
        print(f"{name:24}{times}{rss_bytes[name] / MIB:10.1f}")
    speedup, slowdown = median[peer] / median[small], median[large] / median[small]
    targets = {
        f"{speedup:.1f} times as fast as llm-analysis; at least {LEAST_SPEEDUP} wanted": speedup >= LEAST_SPEEDUP,
        f"{rss_bytes[small] / MIB:.1f} MiB; under {MOST_RSS_BYTES // MIB} wanted": rss_bytes[small] < MOST_RSS_BYTES,
        f"405B takes {slowdown:.1f} times as long; at most {MOST_SLOWDOWN_AT_SCALE} wanted": (
            slowdown <= MOST_SLOWDOWN_AT_SCALE
        ),
    }
    for name, most_queries in ((small_search, 1), (large_search, MOST_QUERIES_AT_SCALE)):
        queries = median[name] / median[peer]
        targets[f"{name} takes {queries:.2f} queries; under {most_queries} wanted"] = queries < most_queries
    targets[f"a search takes {rss_bytes[large_search] / MIB:.1f} MiB; under {MOST_SEARCH_RSS_BYTES // MIB} wanted"] = (
        rss_bytes[large_search] < MOST_SEARCH_RSS_BYTES
    )
    return print_targets(targets)


def main() -> None:
    arguments = parse_arguments(__doc__, default_rounds=30, least_rounds=1)
    if shutil.which("time") is None:
        raise SystemExit("GNU time is missing; Debian's package is `time`")
    raise SystemExit(0 if compare(arguments.headroom, arguments.llm_analysis_python, arguments.rounds) else 1)


if __name__ == "__main__":
    main()
