"""`headroom calibrate`, and the profile that it writes. How well that predicts is for bench/step_time.py."""

import copy
import json
import os

import pytest

from reference.runs import ROOT, answer, run, write_lines
from reference.tiny_models import FAMILIES

RANKS = min(2, len(os.sched_getaffinity(0)))
JOB = ["--model", "smollm2-135m", "--seq-len", 256, "--global-batch", 4]
ON_CPU = ["--device", "cpu", "--gpus", RANKS]
FIT = ["fit", "--stack", "native", *JOB]


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    file = tmp_path_factory.mktemp("calibration") / "my machine.json"
    # Other tests keep the machine busy, and `calibrate` asks for another try where that spoils its timings.
    for rounds in (1, 2, 4, 8):
        done = run("calibrate", *ON_CPU, "--rounds", rounds, "--out", file, "--json")
        if "calibrate again" not in done.stderr:
            break
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["profile"] == json.loads(file.read_text())
    return file


def step_seconds(file, *flags):
    return answer(*FIT, *ON_CPU, "--gpu", file, *flags)["speed"]["step_seconds"]


def test_every_rate_is_measured(profile):
    written = json.loads(profile.read_text())
    assert (written["version"], written["device"], written["calibration"]["ranks"]) == (1, "cpu", RANKS)
    curves = {name for name, value in written["calibration"].items() if isinstance(value, dict)}
    collectives = {"all_gather", "reduce_scatter", "all_reduce"} if RANKS > 1 else set()
    assert curves == {"to_device", "to_host", "update", "host_update", "host_pass"} | collectives


def test_a_machine_half_as_fast_takes_twice_as_long(profile, tmp_path):
    def halved(fields):
        result = copy.copy(fields)
        for key, value in fields.items():
            if isinstance(value, dict):
                result[key] = halved(value)
            elif key.endswith(("tflops", "gb_per_second", "microseconds")):
                result[key] = value * 2 if key.endswith("microseconds") else value / 2
        return result

    slower = tmp_path / "slower.json"
    slower.write_text(json.dumps(halved(json.loads(profile.read_text()))))
    for flags in ([], ["--sharding", "zero3", "--offload", "optimizer"]):
        assert step_seconds(slower, *flags) == pytest.approx(2 * step_seconds(profile, *flags), rel=1e-3)


def test_a_plan_keeps_its_profile_and_trains(profile, tmp_path):
    model, plan = tmp_path / "config.json", tmp_path / "plan.json"
    model.write_text(json.dumps(FAMILIES["llama-1"]))
    job = ["--model", model, "--seq-len", 8, "--global-batch", 2]
    planned = answer("plan", *job, *ON_CPU, "--gpu", profile, "--out", plan)
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": list(range(8))}] * 2)
    trained = answer("train", "--plan", plan, "--data", data, "--steps", 1, "--from-scratch", "--no-save")
    assert trained["cluster"]["gpu"] == str(profile)
    assert trained["predicted"]["step_seconds"] == planned["speed"]["step_seconds"]


def test_other_numbers_of_ranks_are_said_to_be_scaled(profile):
    result = answer(*FIT, "--device", "cpu", "--gpus", RANKS + 1, "--gpu", profile, "--host-ram", "64GiB")
    assert any(f"calibrate --gpus {RANKS + 1}" in line for line in result["assumptions"])


def test_bad_input_is_refused_before_anything_is_measured(profile, tmp_path):
    out = tmp_path / "profile.json"
    broken = json.loads(profile.read_text())
    broken["calibration"]["update"]["gb_per_second"] = 0
    (tmp_path / "broken.json").write_text(json.dumps(broken))
    for command, cause in [
        (["calibrate"], "--out is required"),
        (["calibrate", "--out", tmp_path], "is a folder or a device; name a file"),
        (["calibrate", "--out", tmp_path / "missing" / "profile.json"], "there is no folder"),
        (["calibrate", "--out", out, "--device", "dry"], "computes nothing"),
        (["calibrate", "--out", out, "--device", "cuda"], "this machine has no GPU"),
        ([*FIT, "--gpu", profile], "add --device cpu"),
        ([*FIT, *ON_CPU, "--gpu", ROOT / "tests/fixtures/gpu-v1.json"], "is a GPU's profile"),
        ([*FIT, *ON_CPU, "--gpu", "a100-80gb"], "the cpu device has no GPU"),
        ([*FIT, *ON_CPU, "--gpu", tmp_path / "broken.json"], "gb_per_second"),
    ]:
        done = run(*command)
        assert (done.returncode, done.stdout) == (2, ""), command
        assert cause in done.stderr
    assert not out.exists()


def test_a_failed_run_leaves_the_earlier_profile(tmp_path):
    out = tmp_path / "profile.json"
    earlier = (ROOT / "tests/fixtures/gpu-v1.json").read_text()
    out.write_text(earlier)
    done = run("calibrate", *ON_CPU, "--out", out, env={"HEADROOM_RUNTIME": "/bin/false"})
    assert done.returncode == 3
    assert out.read_text() == earlier
