"""Measures the live and peak bytes of real CPU tensors, by phase, without changing what PyTorch allocates.

It listens to the allocator itself. A dispatch mode would turn off in-place gradient accumulation, and would miss
`storage.resize_` and other threads. Sizes are rounded up as the CUDA caching allocator rounds them.
"""

import ctypes
import enum
import functools
import hashlib
import os
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from reference.runs import Json
from reference.user_cache import cache_folder

BLOCK_BYTES = 512
_LARGEST_NUMBER_BYTES = 16
_EVENT = struct.Struct("4q")


class _Action(enum.IntEnum):
    ALLOCATE = 0
    FREE = 1
    ENTER_OPERATOR = 2
    LEAVE_OPERATOR = 3
    MARK = 4


class Kind(enum.Enum):
    """Only TENSOR would be the same on a GPU. The others together are called scratch."""

    TENSOR = "tensor"
    KERNEL = "kernel"  # Made and freed inside one kernel.
    GLOO = "gloo"  # Gloo's staging copies.
    HOST_VALUE = "host-value"  # A wrapped Python number or a generator's state, which never go to a GPU.


@dataclass(eq=False)
class _Call:
    name: str
    caller: "_Call | None"
    redispatched: bool = False  # Autocast and DTensor call the operator again; the inner call is the kernel.


@dataclass(eq=False)
class Allocation:
    number: int
    requested_bytes: int
    phase: str
    call: _Call | None
    kind: Kind = Kind.TENSOR

    @property
    def block_bytes(self) -> int:
        return -(-self.requested_bytes // BLOCK_BYTES) * BLOCK_BYTES

    def describe(self) -> Json:
        return {
            "number": self.number,
            "bytes": self.block_bytes,
            "requested_bytes": self.requested_bytes,
            "kind": self.kind.value,
            "made_in": self.phase,
            "operator": " > ".join(call.name for call in _outermost_first(self.call)),
        }


@dataclass
class Span:
    """What happened between one mark and the next."""

    phase: str
    update: int
    start_bytes: int
    peak_bytes: int
    peak_with_scratch_bytes: int


@functools.cache
def _hook() -> ctypes.CDLL:
    source = Path(__file__).with_name("tensor_meter_hook.cpp")
    torch_root = Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch.__version__}{torch_root}".encode()).hexdigest()[:16]
    library = cache_folder() / f"tensor-meter-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}.tmp")  # Several ranks may compile at once.
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", str(source)]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-I{torch_root / 'include'}"]
        command += [f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu", "-o", str(unfinished)]
        subprocess.run(command, check=True)
        unfinished.replace(library)
    hook = ctypes.CDLL(str(library))
    hook.meter_stop.restype = ctypes.c_int64
    hook.meter_events.restype = ctypes.c_void_p
    hook.meter_name.argtypes, hook.meter_name.restype = [ctypes.c_int64], ctypes.c_char_p
    hook.meter_owns.argtypes, hook.meter_owns.restype = [ctypes.c_void_p], ctypes.c_bool
    return hook


def is_metered(tensor: torch.Tensor) -> bool:
    """False for memory that PyTorch only borrows: a mapped file, or a NumPy array."""
    return bool(_hook().meter_owns(tensor.untyped_storage()._cdata))


@functools.cache
def _name(index: int) -> str:
    return str(_hook().meter_name(index).decode())


@functools.cache
def _is_kernel(operator: str) -> bool:
    """False for an operator that only calls others, whose temporaries are the same on every device."""
    if not operator.startswith("aten::") or not torch._C._dispatch_has_kernel(operator):
        return False
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator, key) for key in keys)


def _outermost_first(call: _Call | None) -> list[_Call]:
    calls = []
    while call is not None:
        calls.append(call)
        call = call.caller
    return calls[::-1]


def _kernel_around(call: _Call | None) -> _Call | None:
    return next((each for each in _outermost_first(call) if _is_kernel(each.name) and not each.redispatched), None)


def _kind_when_made(requested_bytes: int, call: _Call | None, thread_name: str, generator_bytes: int) -> Kind:
    calls = _outermost_first(call)
    if "gloo" in thread_name or any(each.name.startswith("c10d::") for each in calls):
        return Kind.GLOO
    # Every real tensor comes from a factory operator, or from resizing a storage.
    from_factory = bool(calls) and calls[-1].name.startswith("aten::")
    if not from_factory and (requested_bytes <= _LARGEST_NUMBER_BYTES or requested_bytes == generator_bytes):
        return Kind.HOST_VALUE
    return Kind.TENSOR


class TensorMeter:
    """Counts what is allocated inside its `with` block. Read the results after the block. One at a time."""

    def __init__(self) -> None:
        self._marks = [("load", 0)]
        self._log = b""
        self._hook = _hook()

    def __enter__(self) -> "TensorMeter":
        self._hook.meter_start()
        self._hook.meter_mark()
        return self

    def __exit__(self, *_: object) -> None:
        event_count = self._hook.meter_stop()
        self._log = ctypes.string_at(self._hook.meter_events(), event_count * _EVENT.size)

    def mark(self, phase: str, update: int = 0) -> None:
        """Starts a span. The first, from the start of the block, is `load`."""
        self._marks.append((phase, update))
        self._hook.meter_mark()

    @functools.cached_property
    def spans(self) -> list[Span]:
        spans: list[Span] = []
        live_bytes = live_with_scratch_bytes = 0
        for (phase, update), changes in zip(self._marks, self._changes_by_span, strict=True):
            span = Span(phase, update, live_bytes, live_bytes, live_with_scratch_bytes)
            for sign, allocation in changes:
                live_with_scratch_bytes += sign * allocation.block_bytes
                live_bytes += sign * allocation.block_bytes * (allocation.kind is Kind.TENSOR)
                span.peak_bytes = max(span.peak_bytes, live_bytes)
                span.peak_with_scratch_bytes = max(span.peak_with_scratch_bytes, live_with_scratch_bytes)
            spans.append(span)
        return spans

    def events(self) -> Iterator[Json]:
        """Every allocation and release in order, each with the bytes of tensors alive after it."""
        live_bytes = 0
        for (phase, update), changes in zip(self._marks, self._changes_by_span, strict=True):
            for sign, allocation in changes:
                live_bytes += sign * allocation.block_bytes * (allocation.kind is Kind.TENSOR)
                place = {"phase": phase, "update": update, "event": "allocate" if sign > 0 else "free"}
                yield place | {"live_bytes": live_bytes} | allocation.describe()

    def live_at_peak(self, phase: str | None = None) -> list[Json]:
        """What is alive when tensors last reach their peak, over the whole block or within one phase."""
        candidates = [index for index, span in enumerate(self.spans) if phase in (None, span.phase)]
        peak_index = max(reversed(candidates), key=lambda index: self.spans[index].peak_bytes)
        live: dict[int, Allocation] = {}
        live_bytes = 0
        for index, changes in enumerate(self._changes_by_span[: peak_index + 1]):
            for sign, allocation in changes:
                if index == peak_index and live_bytes == self.spans[index].peak_bytes:
                    break
                live_bytes += sign * allocation.block_bytes * (allocation.kind is Kind.TENSOR)
                if sign > 0:
                    live[allocation.number] = allocation
                else:
                    del live[allocation.number]
        return [allocation.describe() for allocation in live.values()]

    @functools.cached_property
    def _changes_by_span(self) -> list[list[tuple[int, Allocation]]]:
        """For each span, its allocations (+1) and releases (-1) in order."""
        generator_bytes = torch.get_rng_state().numel()
        by_span: list[list[tuple[int, Allocation]]] = []
        calls: dict[int, _Call | None] = {}
        live: dict[int, Allocation] = {}
        freed_in: list[tuple[Allocation, _Call]] = []
        for number, (action, thread, subject, requested_bytes) in enumerate(_EVENT.iter_unpack(self._log)):
            call = calls.get(thread)
            if action == _Action.ENTER_OPERATOR:
                calls[thread] = _Call(_name(subject), call)
                if call is not None and call.name == _name(subject):
                    call.redispatched = True
            elif action == _Action.LEAVE_OPERATOR:
                calls[thread] = call.caller if call else None
            elif action == _Action.MARK:
                by_span.append([])
            elif action == _Action.ALLOCATE and by_span:
                kind = _kind_when_made(requested_bytes, call, _name(thread), generator_bytes)
                live[subject] = Allocation(number, requested_bytes, self._marks[len(by_span) - 1][0], call, kind)
                by_span[-1].append((+1, live[subject]))
            elif action == _Action.FREE and (allocation := live.pop(subject, None)):
                by_span[-1].append((-1, allocation))
                if call is not None and allocation.kind is Kind.TENSOR:
                    freed_in.append((allocation, call))
        # Only now is it known which calls were redispatched.
        for allocation, freeing_call in freed_in:
            kernel = _kernel_around(freeing_call)
            if kernel is not None and kernel is _kernel_around(allocation.call):
                allocation.kind = Kind.KERNEL
        return by_span
