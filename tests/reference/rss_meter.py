"""Measures this process's peak resident memory by phase, from Linux's own high-water mark."""

import contextlib
from pathlib import Path


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:")), 0)


class RssMeter:
    """The `file` figures are the resident pages of libraries and mapped weights, which ranks share."""

    def __enter__(self) -> "RssMeter":
        self.start_bytes, self.start_file_bytes = _status_bytes("VmRSS"), _status_bytes("RssFile")
        self.peak_bytes_by_phase: dict[str, int] = {}
        self._open_phase("load")
        return self

    def __exit__(self, *_: object) -> None:
        self._close_phase()
        self.end_file_bytes = _status_bytes("RssFile")

    def mark(self, phase: str) -> None:
        self._close_phase()
        self._open_phase(phase)

    def _open_phase(self, phase: str) -> None:
        self._phase = phase
        # Some sandboxes cannot reset the mark. A phase's peak then includes the earlier phases.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def _close_phase(self) -> None:
        earlier_bytes = self.peak_bytes_by_phase.get(self._phase, 0)
        self.peak_bytes_by_phase[self._phase] = max(earlier_bytes, _status_bytes("VmHWM"), _status_bytes("VmRSS"))
