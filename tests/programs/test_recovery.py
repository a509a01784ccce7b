"""Trained weights are never deleted, --resume means the same run, and no copy of the data outlives it."""

import json
import os
import shutil
import signal
import subprocess

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from launching import slurm_tasks, started
from reference import pytorch
from reference.runs import BIN, ROOT, answer, children_of, read_metrics, run, write_lines
from reference.tiny_models import FAMILIES


def stopped_once(*words):
    """Runs one update, and saves."""
    return answer(*words, env={"SLURM_JOB_END_TIME": "1"}, status=4)


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def last_line(done, status):
    assert done.returncode == status, done.stderr
    return done.stderr.splitlines()[-1]


def change_one_late_value(base):
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][-1, -1] += 1
    save_file(weights, base / "other")
    (base / "other").replace(base / "model.safetensors")


def disturbed(words, output, disturb, env=None):
    """Holds the ranks still while `disturb` runs, so that it comes before the last update."""
    with started([([BIN / "headroom", *words, "--output", output], env or {})], output, updates=1) as (launcher,):
        ranks = children_of(launcher.pid)
        for rank in ranks:
            os.kill(rank, signal.SIGSTOP)
        disturb()
        for rank in ranks:
            os.kill(rank, signal.SIGCONT)
        errors = launcher.communicate(timeout=120)[1]
    return subprocess.CompletedProcess(words, launcher.returncode, "", errors)


@pytest.mark.parametrize("fault", ["replaced", "moved"])
def test_a_merge_without_its_own_base_keeps_the_adapter_and_one_command_finishes(fault, small, tmp_path):
    base = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "base")
    true_base, output = shutil.copytree(base, tmp_path / "true base"), tmp_path / "out"
    data = shutil.copy(small.data, tmp_path)
    words = [
        "train",
        "--model",
        base,
        "--data",
        data,
        "--tuning",
        "lora",
        "--merge",
        "--steps",
        300,
        "--global-batch",
        1,
    ]
    disturb = {"replaced": lambda: change_one_late_value(base), "moved": lambda: shutil.rmtree(base)}[fault]
    line = last_line(disturbed(words, output, disturb), 3)
    assert f"The adapter is kept in {output / 'adapter'}" in line
    assert not (output / "config.json").exists()
    (tmp_path / "data.jsonl").unlink()

    assert run("train", "--output", output, "--resume").returncode == 3
    answer("export", output, "--merge", "--model", true_base, "--output", tmp_path / "exported")
    assert answer("train", "--output", output, "--resume", "--model", true_base)["steps"] == 300
    expected = peft.PeftModel.from_pretrained(pytorch.load_model(true_base), output / "adapter").merge_and_unload()
    for folder in (output, tmp_path / "exported"):
        torch.testing.assert_close(pytorch.load_model(folder).state_dict(), expected.state_dict())
    assert not (output / ".unfinished").exists()


def test_neither_export_nor_resume_takes_a_base_that_differs_in_one_value(small, tmp_path):
    base = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "base")
    words = ["train", "--model", base, "--data", small.data, "--tuning", "lora", "--steps", 2]
    answer(*words, "--output", tmp_path / "finished")
    stopped_once(*words, "--output", tmp_path / "stopped")
    change_one_late_value(base)
    for folder in ("finished", "stopped"):
        done = run("export", tmp_path / folder, "--merge", "--output", tmp_path / "out")
        assert "is not the model that the adapter was trained on" in last_line(done, 2)
        assert not (tmp_path / "out").exists()
    assert "--model: this is not the model" in last_line(run("train", "--output", tmp_path / "stopped", "--resume"), 2)


def test_a_run_needs_nothing_in_tmpdir_or_of_its_inputs_once_it_has_started(small, tmp_path):
    inputs = tmp_path / "inputs"
    base = shutil.copytree(small.model, inputs / "base")
    words = ["train", "--model", base, "--data", shutil.copy(small.data, inputs), "--steps", 40, "--gpus", 2]
    done = disturbed(words, tmp_path / "out", lambda: shutil.rmtree(inputs), {"TMPDIR": str(inputs)})
    assert done.returncode == 0, done.stderr
    pytorch.load_model(tmp_path / "out")


@pytest.mark.parametrize("launcher", ["own", "srun"])
def test_no_copy_of_the_data_has_a_name_while_it_is_tokenized_or_trained_on(launcher, small, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    os.mkfifo(pipe := tmp_path / "pipe")
    command = [BIN / "headroom", "train", "--model", small.model, "--steps", 10**5, "--output", tmp_path / "out"]
    with started([([*command, "--data", pipe], {"TMPDIR": str(scratch)})]), pipe.open("w"):
        assert list(scratch.iterdir()) == []
    command += ["--data", small.data]
    tasks = [(command, {})] if launcher == "own" else slurm_tasks([command] * 2, nodes=1)
    with started([(words, env | {"TMPDIR": str(scratch)}) for words, env in tasks], tmp_path / "out", updates=1):
        assert list(scratch.iterdir()) == []


def test_a_full_disk_after_the_last_update_loses_nothing(small, tmp_path):
    env = {
        "LD_PRELOAD": str(BIN.parent / "libfull_disk.so"),
        "FULL_DISK_WHILE": str(tmp_path / "out" / "metrics.jsonl"),
    }
    words = ["train", "--model", small.model, "--data", small.data, "--steps", 2, "--save-every", 2]
    assert "--resume finishes the job" in last_line(run(*words, "--output", tmp_path / "out", env=env), 3)
    answer("train", "--output", tmp_path / "out", "--resume", env={"HEADROOM_RUNTIME": "/nothing"})
    answer(*words, "--output", tmp_path / "whole")
    assert files_in(tmp_path / "out")["model.safetensors"] == files_in(tmp_path / "whole")["model.safetensors"]


def test_a_limit_on_file_size_is_named(small, tmp_path):
    command = ["prlimit", "--fsize=20000", BIN / "headroom", "train", "--model", small.model, "--data", small.data]
    done = subprocess.run([*command, "--output", tmp_path], capture_output=True, text=True, check=False)
    assert "raise `ulimit -f`" in last_line(done, 3)


def test_ctrl_c_saves_though_it_has_ended_the_reader_of_the_output(small, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would pass on ignoring it.
    command = [BIN / "headroom", "train", "--model", small.model, "--data", small.data, "--steps", 10**5]
    with started([([*command, "--output", tmp_path], {})], tmp_path, updates=1) as (launcher,):
        launcher.stdout.close()
        launcher.stderr.close()
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 4
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 1


@pytest.fixture(scope="module")
def runs(small, tmp_path_factory):
    """The same run, with no flag at its default, both stopped and finished."""
    folder = tmp_path_factory.mktemp("runs")
    flags = "--steps 6 --lr 0.01 --warmup 2 --lr-schedule cosine --global-batch 3 --seed 5 --precision mixed-bf16"
    flags += " --tuning lora --lora-rank 3 --lora-dropout 0.1 --gpus 2 --sharding zero3 --save-every 3 --eval-split 0.2"
    words = ["train", "--model", small.model, "--data", small.data, *flags.split()]
    answer(*words, "--output", folder / "finished")
    stopped_once(*words, "--output", folder / "stopped")
    return folder


@pytest.mark.parametrize("lost", [[], ["metrics.jsonl"], ["metrics.jsonl", "plan.json"]])
def test_what_is_left_out_on_resuming_is_the_runs_own(lost, runs, tmp_path):
    output = shutil.copytree(runs / "stopped", tmp_path / "out")
    for name in lost:
        (output / name).unlink()
    assert answer("train", "--output", output, "--resume")["changed_on_resume"] == []
    actual, expected = files_in(output), files_in(runs / "finished")
    assert actual["adapter_model.safetensors"] == expected["adapter_model.safetensors"]
    assert json.loads(actual["plan.json"])["training"] == json.loads(expected["plan.json"])["training"]
    assert [line["step"] for line in read_metrics(output)] == list(range(2 if lost else 1, 7))


def test_a_stated_change_is_named_and_takes_effect(runs, tmp_path):
    output = shutil.copytree(runs / "stopped", tmp_path / "out")
    changes = ["--lr", 0.02, "--precision", "mixed-fp16", "--loss-scale", 4096]
    assert answer("train", "--output", output, "--resume", *changes)["changed_on_resume"] == [
        "--loss-scale: is 4096, but was 65536",
        "--lr: is 0.02, but was 0.01",
        "--precision: is mixed-fp16, but was mixed-bf16",
    ]
    assert (read_metrics(output)[1]["loss_scale"], read_metrics(output)[1]["lr"]) == (4096, 0.01)


def test_a_finished_run_is_done_only_if_it_is_the_one_asked_for_and_whole(runs, small, tmp_path):
    output = shutil.copytree(runs / "finished", tmp_path / "out")
    resume, before = ["train", "--output", output, "--resume"], files_in(output)
    moved = ["--data", shutil.copy(small.data, tmp_path), "--model", shutil.copytree(small.model, tmp_path / "moved")]
    assert "nothing to do" in run(*resume, *moved, "--steps", 6).stdout
    other_model = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "other")
    other_data = write_lines(tmp_path / "other.jsonl", small.samples[1:])
    for flag, value in {
        "--data": other_data,
        "--model": other_model,
        "--steps": 9,
        "--epochs": 9,
        "--tuning": "full",
    }.items():
        assert last_line(run(*resume, flag, value), 2).startswith(f"headroom: {flag}: ")
    assert files_in(output) == before
    (output / "adapter_model.safetensors").write_bytes(before["adapter_model.safetensors"][:-1] + b"\1")
    assert "adapter_model.safetensors has changed" in last_line(run(*resume), 3)
    assert "has changed" in last_line(run("export", output, "--output", tmp_path / "exported"), 2)


def test_resuming_says_only_what_is_true(runs, tmp_path):
    output = shutil.copytree(runs / "finished", tmp_path / "out")
    (output / "adapter_config.json").unlink()
    metrics = read_metrics(output)
    assert (
        f"from {metrics[0]['loss']:.4f} to {metrics[-1]['loss']:.4f}"
        in run("train", "--output", output, "--resume").stdout
    )

    (output / "adapter_config.json").unlink()
    for file in output.glob("checkpoints/*/rank-0.safetensors"):
        file.write_bytes(b"")
    line = last_line(run("train", "--output", output, "--resume"), 3)
    assert ("every checkpoint is damaged" in line, "goes on" in line) == (True, False)


def test_a_stopped_run_of_an_earlier_release_keeps_its_own_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / "fixture"))
    result = answer("train", "--output", "run", "--resume", "--host-ram", "4GiB", "--gpu-memory", "1GiB")
    assert (result["steps"], result["changed_on_resume"], result["strategy"]["global_batch"]) == (3, [], 2)


def test_samples_are_cut_to_a_length_that_the_planner_was_allowed_to_choose(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["llama-1"] | {"max_position_embeddings": 4096}))
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": [1] * 4000}])
    words = ["train", "--model", tmp_path, "--from-scratch", "--data", data, "--no-save", "--steps", 1]
    words += ["--gpu-memory", "4MiB", "--allow", "seq-len"]
    assert "--overlong" in last_line(run(*words), 2)
    result = answer(*words, "--overlong", "cut")
    assert result["data"]["train"]["tokens"] == result["strategy"]["seq_len"] < 4000


def test_a_finished_run_with_a_record_of_version_1_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/finished-run-v1", tmp_path / "run")
    assert answer("train", "--output", folder, "--resume")["finished"]
    for name, source in (("model", folder), ("checkpoint", folder / "checkpoints")):
        answer("export", source, "--output", tmp_path / name)
        assert (tmp_path / name / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1] + b"\1")
    assert "its model is damaged" in last_line(run("train", "--output", folder, "--resume"), 3)
