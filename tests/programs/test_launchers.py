"""Every "node" here is a process on loopback."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from launching import free_port, slurm_tasks, started
from reference import pytorch
from reference.pytorch import Recipe
from reference.runs import BIN, answer, children_of, read_metrics, run, write_lines


def train_command(small, output, *more):
    command = [BIN / "headroom", "train", "--model", small.model, "--data", small.data, "--output", output]
    return [*map(str, command), *Recipe().flags(), "--json", *more]


def run_together(commands_and_environments):
    with started(commands_and_environments) as processes:
        return [(*process.communicate(timeout=180), process.returncode) for process in processes]


def assert_matches_pytorch(small, output):
    actual = pytorch.outcome_in(output, pytorch.load_model(output))
    expected = pytorch.train_with_pytorch(small.model, small.samples, Recipe())
    assert max(pytorch.worst_errors(actual, expected).values()) < 1e-4


def two_agents(*options):
    torchrun = [sys.executable, Path(__file__).parent.parent / "helpers" / "torchrun_on_loopback.py", "--no-python"]
    return [*torchrun, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *options]


def test_two_nodes_train_under_torchrun(small, tmp_path):
    torchrun = two_agents("--nproc-per-node=2")
    train = train_command(small, tmp_path / "out", "--sharding", "fsdp-hybrid", "--micro-batch", "1")
    first, second = run_together([([*torchrun, f"--node-rank={node}", *train], {}) for node in (0, 1)])
    assert (first[2], second[2], second[0]) == (0, 0, ""), first[1] + second[1]
    result = json.loads(first[0])
    assert (result["cluster"]["gpus"], result["cluster"]["nodes"], result["strategy"]["shard_group"]) == (4, 2, 2)
    assert_matches_pytorch(small, tmp_path / "out")


def test_a_restart_resumes_though_the_nodes_disagree_on_its_number(small, tmp_path):
    train = train_command(
        small, tmp_path, "--steps", "60", "--save-every", "2", "--lr", "1e-4", "--hang-timeout", "20s"
    )
    # An agent that restarts for the sake of another node does not count that, so the second gets a count of its own.
    torchrun, counts = (
        two_agents("--max-restarts=3"),
        [[], ["bash", "-c", 'TORCHELASTIC_RESTART_COUNT=7 exec "$@"', "-"]],
    )
    tasks = [([*torchrun, f"--node-rank={node}", *counts[node], *train], {}) for node in (0, 1)]
    with started(tasks, tmp_path, updates=5) as agents:
        os.kill(children_of(agents[1].pid)[0], signal.SIGKILL)
        errors = [agent.communicate(timeout=180)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    assert "Resuming from" in errors[0]
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 61))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_torchrun_leads_to_a_checkpoint(number, small, tmp_path):
    torchrun, train = two_agents(), train_command(small, tmp_path, "--steps", "100000", "--save-every", "100000")
    with started([([*torchrun, f"--node-rank={node}", *train], {}) for node in (0, 1)], tmp_path, updates=1) as agents:
        for agent in agents:
            agent.send_signal(number)
        # The ranks hold their agents' pipes open until they end.
        outputs = [agent.communicate(timeout=120)[0] for agent in agents]
    steps = json.loads(outputs[0])["steps"]
    assert [folder.name for folder in tmp_path.glob("checkpoints/*")] == [f"step-{steps:010}"]


def test_the_emitted_sbatch_script_trains_as_srun_would_run_it(small, tmp_path):
    folder = tmp_path / "my 'job' $(x)"
    job = ["--model", small.model, "--device", "cpu", "--gpus", 2, "--nodes", 2, "--data", small.data]
    answer("plan", "--stack", "native", *job, *Recipe().flags(), "--emit", folder)
    script = (folder / "job.sbatch").read_text()
    assert all(
        f"#SBATCH --{option}" in script
        for option in ("nodes=2", "ntasks-per-node=1", "cpus-per-task=", "mem=", "time=0:3")
    )

    (tmp_path / "srun").write_text('#!/bin/sh\nshift\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    command = ["env", f"PATH={tmp_path}:{BIN}:{os.environ['PATH']}", "bash", folder / "job.sbatch"]
    results = run_together(slurm_tasks([command] * 2, nodes=2))
    assert [status for *_, status in results] == [0, 0], results
    assert results[1][:2] == ("", "")
    assert_matches_pytorch(small, folder / "tuned")


def test_an_sbatch_script_asks_for_the_gpus_and_the_ram_of_its_plan(tmp_path):
    job = ["--model", "llama-65b", "--gpu", "a100-80gb", "--gpus", 8, "--seq-len", 2048]
    result = answer("plan", "--stack", "native", *job, "--emit", tmp_path / "job")
    options = dict(
        line[10:].split("=")
        for line in (tmp_path / "job" / "job.sbatch").read_text().splitlines()
        if line.startswith("#SBATCH")
    )
    assert options["gpus-per-node"] == "8"
    assert 1.05 < (int(options["mem"][:-1]) << 30) / result["host"]["peak_bytes"] < 1.2


@pytest.mark.parametrize(
    ("fault", "message"), [("other data", "do not all see the same"), ("no data", "missing.jsonl")]
)
def test_a_fault_on_one_rank_ends_them_all_with_its_cause(fault, message, small, tmp_path):
    data = write_lines(tmp_path / "other.jsonl", small.samples[::-1]) if fault == "other data" else "missing.jsonl"
    commands = [train_command(small, tmp_path / "out"), train_command(small, tmp_path / "out", "--data", str(data))]
    for _, errors, status in run_together(slurm_tasks(commands, nodes=1)):
        assert status in {2, 3}
        assert message in errors


def test_a_batch_script_without_srun_starts_its_own_ranks(small, tmp_path):
    env = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    assert run(*train_command(small, tmp_path / "out", "--gpus", "2")[1:], env=env).returncode == 0
    assert (
        "WORLD_SIZE is 'two'" in run(*train_command(small, tmp_path)[1:], env={"RANK": "0", "WORLD_SIZE": "two"}).stderr
    )


def listening_addresses(process_ids):
    links = {str(link.readlink()) for process in process_ids for link in Path(f"/proc/{process}/fd").iterdir()}
    tables = [Path(f"/proc/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


@pytest.mark.parametrize("launcher", ["own", "srun"])
def test_a_run_on_one_node_listens_on_loopback_only(launcher, small, tmp_path):
    command = train_command(small, tmp_path / "out", "--gpus", "2", "--steps", "100000", "--save-every", "100000")
    tasks = [(command, {})] if launcher == "own" else slurm_tasks([command] * 2, nodes=1)
    with started(tasks, tmp_path / "out", updates=1) as processes:
        ids = [process.pid for process in processes] + children_of(processes[0].pid)
        assert listening_addresses(ids) == {"0100007F"}
        processes[-1].terminate()
        assert [process.wait(60) for process in processes] == [4] * len(processes)
    assert len(read_metrics(tmp_path / "out")) == int(next(tmp_path.glob("out/checkpoints/step-*")).name[5:])
