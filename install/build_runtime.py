"""Builds headroom-runtime against one LibTorch. `headroom build-runtime` starts this with that PyTorch's Python."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import toolchain

KIT = Path(__file__).resolve().parent
# LibTorch's headers take much memory to compile, and login nodes limit a user's.
MOST_JOBS = 8
PROBE = """cmake_minimum_required(VERSION 3.22)
project(probe CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "too old")
endif()
"""


def pip_install(packages: list[str], folder: Path) -> None:
    """Into a folder of its own, so that the user's environment stays as it is."""
    has_pip = (
        subprocess.run([sys.executable, "-m", "pip", "--version"], capture_output=True, check=False).returncode == 0
    )
    pip = [sys.executable, "-m", "pip"] if has_pip or not shutil.which("uv") else ["uv", "pip"]
    if subprocess.run([*pip, "install", "--quiet", "--target", folder, *packages], check=False).returncode != 0:
        raise SystemExit(f"headroom: pip could not fetch {' '.join(packages)}; build on a node with a network")


def missing_cuda_headers(torch_root: Path, cuda: str) -> list[str]:
    """The wheel's CUDA headers include these, which otherwise come only with nvcc."""
    nvidia = torch_root.parent / "nvidia"
    if not cuda or not nvidia.exists():
        return []
    major = cuda.split(".")[0]
    packages = {
        "crt/host_defines.h": f"nvidia-cuda-nvcc-cu12=={cuda}.*" if major == "12" else f"nvidia-cuda-crt=={cuda}.*",
        "nv/target": f"nvidia-cuda-cccl-cu12=={cuda}.*" if major == "12" else f"nvidia-cuda-cccl=={major}.*",
    }
    return [package for header, package in packages.items() if not any(nvidia.glob(f"*/include/{header}"))]


def compiler_environment(work: Path) -> dict[str, str]:
    """The system's, if it has CMake 3.22 and g++ 12; or else conda-forge's."""
    (work / "CMakeLists.txt").write_text(PROBE)
    probe = ["cmake", "-S", str(work), "-B", str(work / "probe")]
    if shutil.which("cmake") and subprocess.run(probe, capture_output=True, check=False).returncode == 0:
        return dict(os.environ)
    pip_install([toolchain.RATTLER], work / "python")
    sys.path.insert(0, str(work / "python"))
    tools = [
        name
        for name in toolchain.packages_in(KIT / "environment.yml")
        if name.startswith(("gxx", "sysroot", "cmake", "ninja"))
    ]
    return os.environ | toolchain.environment_of(toolchain.install(tools)) | {"CMAKE_GENERATOR": "Ninja"}


def build(torch_root: Path, cuda: str, program: Path) -> None:
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        work = Path(folder)
        if headers := missing_cuda_headers(torch_root, cuda):
            pip_install(headers, work / "cuda")
        options = [f"-DHEADROOM_TORCH_ROOT={torch_root}", f"-DHEADROOM_CUDA_HEADERS={work / 'cuda'}"]
        environment = compiler_environment(work)
        jobs = environment.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(MOST_JOBS, len(os.sched_getaffinity(0))))
        for arguments in (
            ["-S", str(KIT), "-B", str(work / "build"), "--log-level=WARNING", *options],
            ["--build", str(work / "build"), "--parallel", jobs],
        ):
            if subprocess.run(["cmake", *arguments], env=environment, stdout=sys.stderr, check=False).returncode != 0:
                raise SystemExit(f"headroom: the runtime did not build against {torch_root}; the cause is above")
        # `headroom` takes the second for the sign that both are there.
        for name in (f"{program.name}-cpu", program.name):
            (work / "build" / name).replace(program.with_name(name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch_root", type=Path)
    parser.add_argument("cuda", help="as in 13.0; empty for none")
    parser.add_argument("program", type=Path)
    build(**vars(parser.parse_args()))
