"""Reads the CUDA caching allocator's own counters by phase, as tensor_meter.py does for the CPU."""

import torch

from reference.tensor_meter import Span


class CudaMeter:
    """Needs a process of its own: workspaces and cached blocks of an earlier job would be counted."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.peak_reserved_bytes = 0
        self.peak_used_bytes = 0

    def __enter__(self) -> "CudaMeter":
        self._open_span("load", 0)
        return self

    def __exit__(self, *_: object) -> None:
        self._close_span()

    def mark(self, phase: str, update: int = 0) -> None:
        self._close_span()
        self._open_span(phase, update)

    def _open_span(self, phase: str, update: int) -> None:
        torch.cuda.reset_peak_memory_stats()
        live_bytes = torch.cuda.memory_allocated()
        self.spans.append(Span(phase, update, live_bytes, live_bytes, live_bytes))

    def _close_span(self) -> None:
        span = self.spans[-1]
        span.peak_bytes = span.peak_with_scratch_bytes = torch.cuda.max_memory_allocated()
        reserved_bytes = torch.cuda.max_memory_reserved()
        # The driver keeps no peak, but what lies outside the allocator only grows. It includes other processes.
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, reserved_bytes)
        self.peak_used_bytes = max(self.peak_used_bytes, reserved_bytes + outside_bytes)
