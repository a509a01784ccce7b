"""Compiles our CUDA kernels with the NVRTC that PyTorch's wheel brings. It needs no GPU, and runs nothing."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

from reference.runs import ROOT

KERNELS = ROOT / "runtime/kernels/cuda"
NVIDIA = Path(torch.__file__).parent.parent / "nvidia"


def compile_for(architecture, nvidia=NVIDIA):
    """Returns the compiler's log, with what the assembler says of each kernel."""
    # NVRTC opens its builtins by name, which finds them only once they are loaded.
    ctypes.CDLL(str(min(nvidia.glob("*/lib/libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(min(nvidia.glob("*/lib/libnvrtc.so.*"))))
    headers = min(nvidia.glob("*/include/cuda_bf16.h")).parent
    options = [f"-arch=sm_{architecture}", "-std=c++20", "-default-device", f"-I{ROOT}", f"-I{headers}", "-Xptxas=-v"]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = (KERNELS / "entry_points.cu").read_bytes()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"entry_points.cu", 0, None, None) == 0
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_without_spilling_a_register(architecture):
    log = compile_for(architecture)
    assert "warning" not in log
    usage = re.findall(r"properties for (\w*entry_point\w*)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert [name for name, stack, spills in usage if (stack, spills) != ("0", "0")] == []

    source = "".join(header.read_text() for header in KERNELS.glob("*.h"))
    kernels = re.findall(r"(template <.*>\n)?struct (\w+) \{\n(?:(?!};).*\n)*?  Grid grid", source)
    assert len(usage) == sum(3 if is_typed else 1 for is_typed, _ in kernels) > 0
