"""Asks `headroom fit` about every causal language model in the installed transformers, at its default size.

    python bench/trace_sweep.py [--sample 20] [--jobs 2] [FAMILY ...]

Each family starts from an empty cache. An answer is firm if it is not `unknown`, and has transformers' own parameter
count. A seeded sample of the traced families is then compared with two updates of the whole model on fake tensors.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from reference.fake_trace import TracedJob, trace
from reference.runs import Json, run

# Under LoRA the activations are much of the peak. Under full tuning the optimizer's state is.
JOBS = {
    "full": TracedJob(2, 384),
    "LoRA": TracedJob(3, 448, lora_targets="all-linear"),
}


@dataclass
class Result:
    family: str
    outcome: str  # It is "firm", "unknown", "refused", "miscounted", "crashed" or "unbuildable".
    cause: str = ""
    is_traced: bool = False
    first_seconds: float = 0
    later_seconds: float = 0


def save_default_config(family: str, folder: Path) -> Json:
    config = json.loads(transformers.CONFIG_MAPPING[family]().to_json_string())
    config |= {"model_type": family, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]}
    (folder / "config.json").write_text(json.dumps(config))
    loaded: Json = transformers.AutoConfig.from_pretrained(folder).to_dict()
    return loaded | {"model_type": family}


def count_parameters(folder: Path) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return sum(parameter.numel() for parameter in model.parameters())


def ask(folder: Path, flags: list[str]) -> tuple[subprocess.CompletedProcess[str], float]:
    start = time.perf_counter()
    env = {"HEADROOM_CACHE": str(folder / "cache"), "HEADROOM_PYTHON": sys.executable}
    done = run("fit", "--model", folder, *flags, "--json", env=env)
    return done, time.perf_counter() - start


def first_line(error: object) -> str:
    return " ".join(str(error).split())[:160]


def sweep(family: str, root: Path) -> Result:
    folder = root / family
    folder.mkdir()
    try:
        save_default_config(family, folder)
    except Exception as error:
        return Result(family, "unbuildable", first_line(error))
    flags = [
        "--gpu",
        "h100-80gb",
        "--gpu-memory",
        "64TiB",
        "--seq-len",
        "128",
        "--micro-batch",
        "1",
        "--precision",
        "pure-bf16",
    ]
    done, first_seconds = ask(folder, flags)
    if done.returncode not in (0, 1, 5):
        return Result(family, "refused" if done.returncode == 2 else "crashed", first_line(done.stderr))
    answer = json.loads(done.stdout)
    result = Result(family, "firm", "", answer["model"]["traced"], first_seconds, ask(folder, flags)[1])
    if answer["verdict"] == "unknown":
        result.outcome, result.cause = "unknown", answer["not_modelled"][0]["message"].rpartition("because ")[2][:160]
        return result
    try:
        parameters = count_parameters(folder)
    except Exception as error:
        return Result(family, "unbuildable", first_line(error))
    if answer["model"]["parameters"] != parameters:
        result.outcome, result.cause = "miscounted", f"{answer['model']['parameters']} for {parameters}"
    return result


def compare(family: str, job_name: str, root: Path) -> float | str:
    """Returns the error of the predicted peak, or why the whole model could not be traced."""
    folder, job = root / family, JOBS[job_name]
    answer = json.loads(ask(folder, job.flags())[0].stdout)
    if any(finding["code"] == "newer-than-library" for finding in answer["findings"]):
        job = replace(job, attention="eager")
    try:
        whole = trace(save_default_config(family, folder), job)
    except Exception as error:
        return type(error).__name__
    return float(answer["gpu"]["peak_allocated_bytes"] / whole.peak_bytes - 1)


def report(results: list[Result]) -> None:
    for result in results:
        if result.outcome != "firm":
            print(f"{result.family}: {result.outcome}: {result.cause}")
    firm = [result for result in results if result.outcome == "firm"]
    traced = [result for result in firm if result.is_traced]
    print(f"Firm and exact: {len(firm)} of {len(results)}, {len(firm) / len(results):.0%}; {len(traced)} traced")
    for name, group, field in (
        ("First answer, traced", traced, "first_seconds"),
        ("Later answers, traced", traced, "later_seconds"),
        ("Later answers, built in", [result for result in firm if not result.is_traced], "later_seconds"),
    ):
        if seconds := sorted((getattr(result, field), result.family) for result in group):
            slowest = ", ".join(f"{family} {each:.3g} s" for each, family in seconds[-3:])
            print(f"{name}: median {statistics.median(each for each, _ in seconds):.3g} s; slowest {slowest}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--sample", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    errors: list[float] = []
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(options.jobs) as pool:
        root = Path(name)
        results = list(pool.map(sweep, options.families, [root] * len(options.families)))
        report(results)
        waiting = [result.family for result in results if result.outcome == "firm" and result.is_traced]
        random.Random(0).shuffle(waiting)
        # Fake tensors cannot run a model that reads its own values, so the next family takes the place of such a one.
        while waiting and len(errors) < options.sample:
            count = options.sample - len(errors)
            drawn, waiting = waiting[:count], waiting[count:]
            names = [list(JOBS)[index % len(JOBS)] for index in range(len(drawn))]
            for family, job, error in zip(drawn, names, pool.map(compare, drawn, names, [root] * count), strict=True):
                print(
                    f"{family}, {job}:",
                    f"no reference ({error})" if isinstance(error, str) else f"{error:+.2%}",
                    flush=True,
                )
                errors += [] if isinstance(error, str) else [abs(error)]
    if errors:
        print(f"Peak of {len(errors)}: median error {statistics.median(errors):.2%}, largest {max(errors):.2%}")
    is_firm_enough = sum(result.outcome == "firm" for result in results) >= 0.85 * len(results)
    is_sound = all(result.outcome != "crashed" for result in results)
    return 0 if is_firm_enough and is_sound and max(errors, default=0) <= 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
