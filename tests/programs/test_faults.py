import os
import signal
import time
from contextlib import contextmanager

import pytest

from launching import slurm_tasks, started
from reference import fault_trials
from reference.runs import BIN, answer, children_of, has_ended, run

FIRST_CHECKPOINT = "checkpoints/step-0000000002"


def endless(small, output, *more):
    job = ["--model", small.model, "--data", small.data, "--output", output, "--resume", "--global-batch", 4]
    return [BIN / "headroom", "train", *job, "--steps", 10**5, "--save-every", 2, "--sharding", "zero3", *more]


def fault(name, output, rank=1):
    runtime = {"HEADROOM_RUNTIME": str(BIN / "headroom-fault-probe")}
    return runtime | {"FAULT": name, "FAULT_RANK": str(rank), "FAULT_AFTER": str(output / FIRST_CHECKPOINT)}


@contextmanager
def three_ranks(small, output, *more, env=None):
    with started([(endless(small, output, "--gpus", 3, *more), env or {})], output, updates=1) as (launcher,):
        ranks = children_of(launcher.pid)
        yield launcher, ranks
        deadline = time.monotonic() + 60
        while not all(map(has_ended, ranks)):
            assert time.monotonic() < deadline, "a rank was left behind"
            time.sleep(0.01)


def last_line_of(process):
    line = process.communicate(timeout=120)[1].splitlines()[-1]
    assert process.returncode == 3, line
    return line


def assert_resumes(small, output):
    newest = max(output.glob("checkpoints/step-*"))
    done = run(*endless(small, output, "--steps", int(newest.name[5:]) + 1)[1:])
    assert (done.returncode, f"Resuming from {newest}" in done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("rank", "number", "message"),
    [
        (0, signal.SIGKILL, "rank 0 was ended by signal 9"),
        (2, signal.SIGKILL, "rank 2 was ended by signal 9"),
        (0, signal.SIGSTOP, "rank 0 has stopped answering"),
        (1, signal.SIGSTOP, "rank 1 has stopped answering"),
    ],
)
def test_a_killed_or_frozen_rank_ends_the_job_and_is_named(rank, number, message, small, tmp_path):
    with three_ranks(small, tmp_path, "--hang-timeout", "6s", "--save-every", 10**5) as (launcher, ranks):
        os.kill(ranks[rank], number)
        assert message in last_line_of(launcher)


def test_a_rank_that_hangs_in_a_step_is_named_and_not_those_that_wait_for_it(small, tmp_path):
    with three_ranks(small, tmp_path, "--hang-timeout", "6s", env=fault("hang", tmp_path)) as (launcher, _):
        assert "rank 1 failed: it hangs in its step 'backward'" in last_line_of(launcher)
    assert_resumes(small, tmp_path)


def test_a_collective_that_never_ends_is_ended_by_the_hang_timeout(small, tmp_path):
    with three_ranks(small, tmp_path, "--hang-timeout", "6s", env=fault("stall", tmp_path)) as (launcher, _):
        assert "every rank is alive, but a collective or a GPU never finishes" in last_line_of(launcher)


@pytest.mark.parametrize("frozen", [0, 2])
def test_under_srun_all_the_others_name_a_frozen_rank(frozen, small, tmp_path):
    command = endless(small, tmp_path, "--hang-timeout", "6s")
    with started(slurm_tasks([command] * 3, nodes=1), tmp_path, updates=3) as ranks:
        ranks.pop(frozen).send_signal(signal.SIGSTOP)
        lines = [last_line_of(rank) for rank in ranks]
    assert all(f"rank {frozen} has stopped answering" in line for line in lines), lines


def test_a_job_that_is_suspended_as_a_whole_goes_on(small, tmp_path):
    with three_ranks(small, tmp_path, "--hang-timeout", "6s") as (launcher, ranks):
        for number, seconds in [(signal.SIGSTOP, 7), (signal.SIGCONT, 1)]:
            for rank in ranks:
                os.kill(rank, number)
            time.sleep(seconds)
        launcher.terminate()
        assert launcher.wait(60) == 4


def test_the_ranks_end_with_their_launcher_and_its_lock_with_them(small, tmp_path):
    output = tmp_path / "out"
    with three_ranks(small, output, env={"TMPDIR": str(tmp_path)}) as (launcher, _):
        while not list(output.glob("checkpoints/step-*")):
            time.sleep(0.01)
        assert "another run is using" in run(*endless(small, output)[1:]).stderr
        launcher.kill()
    assert_resumes(small, output)


@pytest.mark.parametrize(
    ("name", "cause", "advice"),
    [
        ("nan", "is not finite in update 3", "try a lower --lr"),
        ("crowd", "rank 1 failed: ", "if another program took that memory"),
        ("full disk", "No space left on device", "free some space"),
    ],
)
def test_a_fault_gives_its_cause_and_the_way_on_and_keeps_the_checkpoint(name, cause, advice, small, tmp_path):
    env = fault(name, tmp_path)
    if name == "full disk":
        env = {"LD_PRELOAD": str(BIN.parent / "libfull_disk.so"), "FULL_DISK_WHILE": env["FAULT_AFTER"]}
    with started([(endless(small, tmp_path, "--gpus", 2, "--gpu-memory", "2MiB"), env)]) as (launcher,):
        line = last_line_of(launcher)
    assert cause in line
    assert advice in line
    assert f"{tmp_path / FIRST_CHECKPOINT} is kept, and --resume goes on from it" in line
    assert {file.name for file in tmp_path.iterdir()} == {
        ".gitignore",
        "checkpoints",
        "data_counts.json",
        "metrics.jsonl",
        "plan.json",
    }
    assert_resumes(small, tmp_path)


def test_each_kind_of_fault_at_a_seeded_moment_loses_nothing(tmp_path):
    trials = fault_trials.run_trials(range(len(fault_trials.FAULTS)), tmp_path)
    assert [trial for trial in trials if trial.problems] == []
    assert {trial.fault for trial in trials} == set(fault_trials.FAULTS)
    assert {trial.status for trial in trials} - {0}


def test_deterministic_kernels_are_planned_for_and_stored(tmp_path):
    job = ["--stack", "native", "--model", "llama-3.2-1b", "--gpu", "h100-80gb", "--seq-len", 8192]
    job += ["--set", "loss_chunk_tokens=128", "--checkpointing", "full", "--micro-batch", 1, "--attention", "flash"]
    usual = answer("plan", *job)["gpu"]
    fixed = answer("plan", *job, "--deterministic", "--out", tmp_path / "plan.json")["gpu"]
    assert fixed["workspace_bytes"] > usual["workspace_bytes"]
    assert answer("fit", "--plan", tmp_path / "plan.json")["gpu"] == fixed
