import json
import shutil
import signal
import time

import pytest

from reference import pytorch
from reference.runs import BIN, ROOT, answer, read_metrics, run, write_lines
from reference.tiny_models import FAMILIES

STEPS = 60


def command(small, output, *more):
    job = ["--model", small.model, "--data", small.data, "--output", output, "--resume", "--global-batch", 4]
    return ["train", *job, "--steps", STEPS, "--lr", 0.003, "--adam-eps", 1e-4, "--save-every", 7, *more]


def weights_of(output):
    return next(output.glob("*.safetensors")).read_bytes()


def losses_of(output):
    return [(line["step"], line["loss"]) for line in read_metrics(output)]


def unfinish(output):
    for file in [*output.glob("*.safetensors"), *output.glob("*config.json")]:
        file.unlink()


@pytest.mark.parametrize(
    "plan",
    [
        "--gpus 2 --sharding zero3 --offload optimizer,params --precision mixed-fp16 --loss-scale 1e7",
        "--gpus 1 --optimizer adafactor --precision pure-bf16",
        "--gpus 2 --sharding ddp --tuning lora --lora-dropout 0.1",
    ],
)
def test_resuming_under_the_same_plan_changes_no_bit(plan, small, tmp_path):
    words = command(small, tmp_path / "out", *plan.split(), "--steps", 20)
    answer(*words)
    assert [folder.name for folder in sorted(tmp_path.glob("out/checkpoints/*"))] == [
        "step-0000000007",
        "step-0000000014",
    ]
    expected = weights_of(tmp_path / "out"), losses_of(tmp_path / "out")
    assert "nothing to do" in run(*words).stdout

    unfinish(tmp_path / "out")
    assert "Resuming from" in run(*words).stderr
    assert (weights_of(tmp_path / "out"), losses_of(tmp_path / "out")) == expected


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_run_goes_on_under_another_plan_on_other_ranks(optimizer, small, tmp_path):
    output = tmp_path / "out"
    words = command(small, output, "--steps", 10, "--optimizer", optimizer)
    answer(*words, "--gpus", 2, "--sharding", "zero3")
    expected = pytorch.outcome_in(output, pytorch.load_model(output))
    unfinish(output)
    answer(*words, "--gpus", 3, "--sharding", "zero1", "--offload", "optimizer", "--micro-batch", 1)
    assert max(pytorch.worst_errors(pytorch.outcome_in(output, pytorch.load_model(output)), expected).values()) < 1e-4


@pytest.fixture(scope="module")
def undisturbed(small, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    answer(*command(small, output, "--gpus", 2))
    return output


def test_a_chain_of_stopped_and_killed_jobs_ends_as_an_undisturbed_run(undisturbed, small, tmp_path):
    output = tmp_path / "out"
    words = command(small, output, "--gpus", 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on ignoring it
    probe = {"HEADROOM_RUNTIME": str(BIN / "headroom-fault-probe"), "FAULT_RANK": "1", "FAULT_AFTER": "/"}
    for number, status in [(signal.SIGUSR1, 4), (signal.SIGKILL, -9), (signal.SIGINT, 4), (signal.SIGTERM, 4)]:
        assert run(*words, env=probe | {"FAULT": str(int(number)), "TMPDIR": str(tmp_path)}).returncode == status
        assert not (output / "config.json").exists()
    stopped = answer(*words, env={"SLURM_JOB_END_TIME": str(int(time.time()))}, status=4)
    assert (stopped["finished"], stopped["steps"]) == (False, len(read_metrics(output)))
    assert answer(*words, "--time-limit", "1h")["steps"] == STEPS
    assert (weights_of(output), losses_of(output)) == (weights_of(undisturbed), losses_of(undisturbed))


def test_a_time_limit_is_kept(small, tmp_path):
    result = answer(
        *command(small, tmp_path / "out", "--steps", 10**6, "--save-every", 10**6, "--time-limit", "4s"), status=4
    )
    assert (tmp_path / "out" / "checkpoints" / f"step-{result['steps']:010}").exists()


@pytest.mark.parametrize("file", ["rank-0.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(file, undisturbed, small, tmp_path):
    output = shutil.copytree(undisturbed, tmp_path / "out")
    unfinish(output)
    victim = max(output.glob("checkpoints/*")) / file
    content = victim.read_bytes()
    victim.write_bytes(
        content.replace(b'"step": 56', b'"step": 55')
        if file.endswith("json")
        else content[:-1] + bytes([content[-1] ^ 1])
    )
    done = run(*command(small, output, "--gpus", 2))
    assert f"Damaged, and passed over: {victim}" in done.stderr
    assert "step-0000000049" in done.stderr
    assert weights_of(output) == weights_of(undisturbed)


def test_a_changed_run_is_refused_by_name_and_nothing_is_touched(undisturbed, small, tmp_path):
    output = shutil.copytree(undisturbed, tmp_path / "out")
    unfinish(output)
    before = {file: file.read_bytes() for file in output.rglob("*") if file.is_file()}
    changes = {
        "--data": write_lines(tmp_path / "other.jsonl", small.samples[1:]),
        "--model": pytorch.save_random_model(FAMILIES["llama-3.2"] | {"rope_theta": 900.0}, tmp_path / "model"),
        "--global-batch": 5,
        "--optimizer": "sgd",
        "--steps": 3,
    }
    for flag, value in changes.items():
        done = run(*command(small, output, flag, value))
        assert (done.returncode, done.stderr.splitlines()[-1].split(":")[1].strip()) == (2, flag)
    assert "by adding --resume" in run(*[word for word in command(small, output) if word != "--resume"]).stderr
    assert {file: file.read_bytes() for file in output.rglob("*") if file.is_file()} == before


def test_a_checkpoint_of_version_1_still_resumes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / "fixture")
    train = ["train", "--model", fixture, "--from-scratch", "--data", fixture / "data.jsonl", "--steps", 3, "--lr", 0.1]
    assert "Resuming" in run(*train, "--output", fixture / "run", "--resume").stderr
    answer(*train, "--global-batch", 2, "--output", tmp_path / "whole")
    resumed, whole = (pytorch.outcome_in(run, pytorch.load_model(run)) for run in (fixture / "run", tmp_path / "whole"))
    assert max(pytorch.worst_errors(resumed, whole).values()) < 1e-3
    assert json.loads(next(fixture.glob("run/checkpoints/*/checkpoint.json")).read_text())["version"] == 1
