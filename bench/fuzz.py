"""Runs each libFuzzer target of tests/fuzz/targets.cpp, after `scripts/sanitize --build`.

It starts from tests/fuzz/seeds and the examples. What it learns, and any input that crashes, is kept in --work.
Fix a crash, and add its input to the seeds.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference.runs import ROOT

_SHIPPED_SEEDS = {
    "shell": ["examples/*/*.sh"],
    "python": ["examples/*/*.py"],
    "settings": ["examples/*/*.yaml", "examples/*/ds_config.json"],
    "jinja": [],
    "tokenizer": ["examples/tiny-model/tokenizer.json"],
    "data": ["examples/alpaca.json"],
    "model": ["models/presets/*.json"],
    "stored": ["tests/fixtures/*.json", "tests/fixtures/**/checkpoint.json", "examples/report.yaml"],
}


def fuzz(target: str, work: Path, limit: list[str]) -> bool:
    corpus = work / target
    corpus.mkdir(parents=True, exist_ok=True)
    for pattern in [f"tests/fuzz/seeds/{target}/*", *_SHIPPED_SEEDS[target]]:
        for seed in ROOT.glob(pattern):
            shutil.copyfile(seed, corpus / f"{seed.parent.name}-{seed.name}")
    command = [str(ROOT / "build" / "sanitized" / "bin" / "headroom-fuzz"), str(corpus), *limit, "-max_len=8192"]
    command += [
        "-timeout=20",
        "-print_funcs=0",
        "-close_fd_mask=3",
        "-print_final_stats=1",
        f"-artifact_prefix={work}/{target}-",
    ]
    env = {"FUZZ_TARGET": target, "FUZZ_MODEL": str(ROOT / "examples" / "tiny-model"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        print(f"{target}: FAILED\n{done.stderr[-6000:]}", flush=True)
        return False
    runs, edges = re.findall(r"^#(\d+)\s+DONE\s+cov: (\d+)", done.stderr, re.MULTILINE)[-1]
    print(f"{target}: {runs} inputs reached {edges} edges, and none crashed", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(_SHIPPED_SEEDS), help=", ".join(_SHIPPED_SEEDS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--runs", type=int, help="a fixed, seeded number of inputs instead")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "fuzz")
    options = parser.parse_args()
    limit = [f"-runs={options.runs}", "-seed=1"] if options.runs else [f"-max_total_time={options.seconds}"]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda target: fuzz(target, options.work.resolve(), limit), options.targets))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
