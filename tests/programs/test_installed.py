"""What needs no network of an install. scripts/test-install takes each route in full."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reference.runs import BIN, ROOT, answer, read_metrics, run

JOB = ["--model", "llama-7b", "--gpu", "a100-80gb", "--gpus", "8", "--seq-len", "2048"]
TRAIN = ["train", "--model", ROOT / "examples/tiny-model", "--from-scratch", "--data", ROOT / "examples/alpaca.json"]


def output_of(*command, env=None, status=0, timeout=300):
    done = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, check=False, timeout=timeout
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


def with_torch(folder, version):
    """An environment whose Python finds only the version file of such a PyTorch."""
    (folder / "torch").mkdir(exist_ok=True)
    (folder / "torch" / "__init__.py").touch()
    (folder / "torch" / "version.py").write_text(f"__version__ = '{version}'\ncuda: Optional[str] = '12.8'\n")
    path = f"{Path(sys.executable).parent}:/bin"
    return {"PATH": path, "PYTHONPATH": str(folder), "HEADROOM_CACHE": str(folder / "cache")}


def test_a_moved_install_answers_as_the_build_does_with_its_own_libraries(installed):
    assert json.loads(output_of(installed / "bin/headroom", "plan", *JOB, "--json")) == answer("plan", *JOB)
    libraries = output_of("ldd", installed / "bin/headroom").splitlines()
    assert all(str(installed) in line for line in libraries if "yaml" in line or "stdc++" in line)
    assert [path.name for path in installed.glob("include/**/*.h")] == ["planner.h"]


def test_the_example_builds_outside_the_tree_and_agrees_with_the_command(installed, tmp_path):
    output_of("cmake", "-S", ROOT / "examples/library", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={installed}")
    output_of("cmake", "--build", tmp_path)
    gpus, flags = output_of(tmp_path / "fewest-gpus", "llama-7b", "a100-40gb").split(" GPUs, ")
    job = [*JOB, "--gpu", "a100-40gb", "--offload", "none"]
    assert answer("fit", *job, "--stack", "native", "--gpus", gpus, *flags.split(": ")[1].split())["verdict"] == "fits"
    assert answer("plan", *job, "--gpus", int(gpus) // 2, status=1)["verdict"] == "gpu-oom"
    assert "did you mean 'llama-7b'" in output_of(tmp_path / "fewest-gpus", "lama-7b", "t4", status=2)


def test_the_installed_kit_builds_a_runtime_that_trains(installed, tmp_path):
    env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HEADROOM_CACHE": str(tmp_path / "cache")}
    output_of(installed / "bin/headroom", "build-runtime", env=env, timeout=1800)
    job = [*TRAIN, "--device", "cpu", "--steps", 2, "--json"]
    own = json.loads(output_of(installed / "bin/headroom", *job, "--output", tmp_path / "installed", env=env))
    assert own["steps"] == answer(*job, "--output", tmp_path / "built")["steps"] == 2
    losses = [
        [row["loss"] for row in read_metrics(tmp_path / name) if "loss" in row] for name in ("installed", "built")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_train_says_what_to_install_or_build(installed, tmp_path):
    installed = shutil.copytree(installed, tmp_path / "own copy", symlinks=True)

    def refusal(env):
        return output_of(installed / "bin/headroom", *TRAIN, "--no-save", env=env, status=2)

    assert "has none; run `pip install 'torch>=2.10,<2.17'`, and then `headroom build-runtime`" in refusal(
        {"PATH": "/x"}
    )
    volta = {"LD_LIBRARY_PATH": str(BIN.parent / "fake_driver"), "FAKE_GPU_NAME": "Tesla V100-SXM2-32GB"}
    volta |= {"FAKE_GPU_MAJOR": "7", "FAKE_GPU_MIB": "32500", "FAKE_GPU_FREE_MIB": "32500"}
    assert "has 2.4.1; run `pip install torch==2.10.0`" in refusal(with_torch(tmp_path, "2.4.1") | volta)
    assert "not built yet for this environment's PyTorch 2.10.0" in refusal(with_torch(tmp_path, "2.10.0"))

    # A stand-in for the compiler's work, so that a later upgrade has a runtime to leave behind.
    script = installed / "lib/headroom/runtime-kit/build_runtime.py"
    script.write_text(
        "import os, sys\nos.makedirs(os.path.dirname(sys.argv[3]))\nos.symlink('/bin/true', sys.argv[3])\n"
    )
    output_of(installed / "bin/headroom", "build-runtime", env=with_torch(tmp_path, "2.10.0"))
    version = output_of(installed / "bin/headroom", "--version", env=with_torch(tmp_path, "2.10.0") | volta)
    assert "LibTorch  2.10.0 with CUDA 12.8" in version
    assert "cuda:1    Tesla V100-SXM2-32GB, 31.74 GiB, compute capability 7.0, --gpu v100-32gb" in version
    assert "built for PyTorch 2.10.0, and this environment now has 2.12.1" in refusal(with_torch(tmp_path, "2.12.1"))


def test_a_build_notices_that_its_pytorch_was_upgraded(tmp_path):
    with_torch(tmp_path, "2.12.0")
    for name in ("headroom", "headroom-runtime"):
        (tmp_path / name).write_bytes((BIN / "headroom").read_bytes())
        (tmp_path / name).chmod(0o755)
    (tmp_path / "headroom-runtime.libtorch").write_text(f"2.11\n{tmp_path / 'torch'}\n")
    assert "built for PyTorch 2.11, but" in output_of(tmp_path / "headroom", *TRAIN, "--no-save", status=2)


def test_every_commands_help_has_an_example_that_parses():
    commands = run("completion", "bash", "--line", "headroom ").stdout.split()
    assert {"fit", "train", "build-runtime"} <= set(commands)
    for command in commands:
        example = run(command, "--help").stdout.split("Example:")[1].split()
        assert example[:2] == ["headroom", command]
        # The added flag keeps the command from running, and is reported only if all the rest parses.
        words = example[1 : example.index(">>")] if ">>" in example else example[1:]
        done = run(*words, "--not-a-flag")
        assert "does not take '--not-a-flag'" in done.stderr


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("headroom ch", "check"),
        ("headroom plan --sha", "--sharding"),
        ("headroom plan --model llama-2-7", "llama-2-70b llama-2-7b"),
        ("headroom fit --stack m", "megatron"),
        ("headroom train --data ", ""),
    ],
)
def test_bash_completes(line, offered):
    script = 'eval "$(headroom completion bash)"; COMP_LINE=$1 COMP_POINT=${#1} _headroom; echo "${COMPREPLY[@]}"'
    assert sorted(output_of("bash", "-c", script, "-", line, env={"PATH": f"{BIN}:/bin"}).split()) == offered.split()
