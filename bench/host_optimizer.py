"""Times the host's AdamW beside DeepSpeed's CPUAdam and the memory's rate, in turns, on every core.

Each side takes scaled gradients, unscales and clips them, updates fp32 state and leaves bf16 weights. DeepSpeed does
that as its ZeRO offload does: a cast, a product, CPUAdam and a cast back. It compiles CPUAdam on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import timeit
from collections import defaultdict
from pathlib import Path

from reference.runs import BIN

ELEMENTS = 1 << 26
LEAST_SPEED_UP = 1.2
LEAST_SHARE_OF_MEMORY = 0.8


def deepspeed_rates() -> dict[str, float]:
    """Parameters a second, by the type of the gradients."""
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    master = torch.nn.Parameter(torch.rand(ELEMENTS))
    master.grad = torch.rand(ELEMENTS)
    narrow_gradients, weights = master.grad.bfloat16(), master.detach().bfloat16()
    optimizer = DeepSpeedCPUAdam([master], lr=1e-4, weight_decay=0.01)

    def step(casts: bool) -> None:
        (master.grad.copy_(narrow_gradients) if casts else master.grad).mul_(0.99)
        optimizer.step()
        weights.copy_(master.detach())

    step(casts=True)
    return {
        "fp32": ELEMENTS / statistics.median(timeit.repeat(lambda: step(casts=False), number=1, repeat=5)),
        "bf16": ELEMENTS / statistics.median(timeit.repeat(lambda: step(casts=True), number=1, repeat=5)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    os.environ |= {"DS_ACCELERATOR": "cpu", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [str(BIN / "headroom-kernel-bench"), "--benchmark_filter=adamw|memory", "--benchmark_format=json"]
    samples = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        for row in json.loads(subprocess.check_output(command))["benchmarks"]:
            for unit in ("bytes", "parameters"):
                samples[row["name"].removesuffix("/real_time"), unit].append(row.get(unit, 0))
        for dtype, rate in deepspeed_rates().items():
            samples["deepspeed", dtype].append(rate)
    median = {key: statistics.median(values) for key, values in samples.items()}

    is_met = True
    print(f"Memory: {median['memory_rate', 'bytes'] / 1e9:.1f} GB/s")
    for dtype in ("fp32", "bf16"):
        ours, theirs = median[f"host_adamw/{dtype}", "parameters"], median["deepspeed", dtype]
        share = median[f"host_adamw/{dtype}", "bytes"] / median["memory_rate", "bytes"]
        print(
            f"{dtype} gradients: {ours / 1e6:.0f}M parameters/s against {theirs / 1e6:.0f}M, {ours / theirs:.2f}x"
            f" (at least {LEAST_SPEED_UP}); {share:.0%} of the memory's rate (at least {LEAST_SHARE_OF_MEMORY:.0%})"
        )
        is_met = is_met and ours / theirs >= LEAST_SPEED_UP and share >= LEAST_SHARE_OF_MEMORY
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
