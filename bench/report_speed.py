"""Times a report of 10 models, 8 GPU types and 6 counts, beside 100 single queries of llm-analysis.

Both are whole processes, and the queries run one after another. `fit_speed.py --help` says how to install llm-analysis.
"""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from fit_speed import LLM_ANALYSIS_7B, Command, parse_arguments, print_targets

QUERIES = 100
# Of the cores' time. Writing the page takes one core, and so does the last cell.
LEAST_USE_OF_CORES = 0.8

MODELS = (
    "qwen2.5-0.5b,llama-3.2-1b,llama-3.2-3b,llama-7b,mistral-7b,llama-3.1-8b,llama-13b,qwen2.5-32b,llama-65b,"
    "llama-3.1-70b"
)
GPUS = "v100-16gb,v100-32gb,rtx-3090,rtx-4090,l40s,a100-40gb,a100-80gb,h100-80gb"
REPORT = f"report --model {MODELS} --gpu {GPUS} --gpus 1,2,4,8,16,32 --seq-len 2048 --tokens 1B --price 1"


def seconds_of(command: Command, times: int = 1) -> tuple[float, float]:
    """On the wall and on the cores."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    for _ in range(times):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(headroom: Path, llm_analysis_python: Path, rounds: int) -> bool:
    """Prints the table, and returns whether every target is met."""
    query = [str(llm_analysis_python), *LLM_ANALYSIS_7B.split()]
    seconds_of(query)
    ours, theirs, pages = [], [], set()
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        for _ in range(rounds):
            ours.append(seconds_of([str(headroom), *REPORT.split(), "--out", str(page)]))
            pages.add(page.read_bytes())
            theirs.append(seconds_of(query, QUERIES))

    cores = len(os.sched_getaffinity(0))
    (wall, busy), (rival_wall, rival_busy) = (
        map(statistics.median, zip(*each, strict=True)) for each in (ours, theirs)
    )
    print(f"Medians of {rounds} interleaved rounds on {cores} cores, at a load of {os.getloadavg()[0]:.1f}")
    print(f"{'':28}{'wall s':>8}{'CPU s':>8}")
    print(f"{'headroom, 480 set-ups':28}{wall:8.2f}{busy:8.2f}")
    print(f"{f'llm-analysis, {QUERIES} queries':28}{rival_wall:8.2f}{rival_busy:8.2f}")
    targets = {
        f"as long as {QUERIES * wall / rival_wall:.0f} queries; at most {QUERIES} wanted": wall <= rival_wall,
        f"{busy / wall:.1f} of {cores} cores busy": busy / wall >= LEAST_USE_OF_CORES * cores,
        "the same bytes in every round": len(pages) == 1,
    }
    return print_targets(targets)


def main() -> None:
    # It takes two rounds to compare their bytes.
    arguments = parse_arguments(__doc__, default_rounds=3, least_rounds=2)
    raise SystemExit(0 if compare(arguments.headroom, arguments.llm_analysis_python, arguments.rounds) else 1)


if __name__ == "__main__":
    main()
