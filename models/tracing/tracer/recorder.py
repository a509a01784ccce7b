"""Follows each tensor from the step that makes it until Python lets go of it."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

import torch

from .steps import TRACED_DTYPE, Program, Step, UntraceableError, Value

# No layer that transformers has comes near this. It ends a loop that would take minutes.
MOST_STEPS = 400_000


_places_in_source: dict[tuple[int, int], int] = {}


def _place_of(frame: FrameType) -> int:
    """From Python 3.11 on, the instruction that makes a call changes as code warms up. Its position does not."""
    code, instruction = frame.f_code, frame.f_lasti
    key = id(code), instruction
    if key not in _places_in_source:
        positions = getattr(code, "co_positions", None)
        position = next(islice(positions(), instruction // 2, None)) if positions else instruction
        _places_in_source[key] = 0 if frame.f_globals.get("__package__") == __package__ else hash((code, position))
    return _places_in_source[key]


def _site(name: str, outer_site: int, outer_frame: FrameType) -> int:
    places: list[Any] = [name, outer_site]
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not outer_frame:
        if place := _place_of(frame):
            places.append(place)
        frame = frame.f_back
    return hash(tuple(places))


class Recorder:
    def __init__(self, parameters: Sequence[Any]) -> None:
        self.outer = self.program = Program()
        self._callers = [(0, sys._getframe(1))]
        self.is_paused = False
        self.autocast_is_off = False
        self._open_modules: list[Step] = []
        self.operators_of_call: Counter[str] = Counter()  # The current call of a function has run these.
        self.type_source: Any = None  # A new 16-bit tensor has its type from this value.
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}
        self._live: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._constants: list[Any] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.is_paused = before

    def call_module(self, entry: Step, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._open_modules.append(entry)
        self._callers.append((entry.site, sys._getframe()))
        result = call(*args, **kwargs)
        self._callers.pop()
        self._open_modules.pop()
        return result

    def add_step(self, kind: str, inputs: Sequence[Value | None] = (), name: str = "", **facts: Any) -> Step:
        step = Step(
            kind, _site(name or kind, *self._callers[-1]), list(inputs), facts=facts, has_graph=torch.is_grad_enabled()
        )
        self.program.steps.append(step)
        if len(self.program.steps) > MOST_STEPS:
            raise UntraceableError(f"one of its layers takes more than {MOST_STEPS:,} steps")
        return step

    def new_value(self, step: Step, tensor: Any) -> Value:
        value = Value(self.program, len(self.program.values), tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self.program.values.append(value)
        step.outputs.append(value)
        return value

    def add_output(self, step: Step, tensor: Any) -> Value:
        """Gives the tensor a new value, which ends the one that it had."""
        value = self.new_value(step, tensor)
        key = id(tensor)
        self._end(key)
        self._live[key] = weakref.ref(tensor, lambda _: self._end(key)), value
        return value

    def _end(self, key: int) -> None:
        if key in self._live:
            value = self._live.pop(key)[1]
            value.freed_at = len(value.program.steps)
            value.program.steps.append(Step("free", 0, [value]))

    def take_live_tensors(self, program: Program) -> list[tuple[Any, Value]]:
        keys = [key for key, (_, value) in self._live.items() if value.program is program]
        return sorted(((self._live[key][0](), self._live.pop(key)[1]) for key in keys), key=lambda pair: pair[1].index)

    def known_value(self, tensor: Any) -> Value | None:
        """Returns the tensor's value in whichever program made it, and records nothing."""
        entry = self._live.get(id(tensor))
        return entry[1] if entry else None

    def is_parameter(self, tensor: Any) -> bool:
        return id(tensor) in self._places

    def parameter_of(self, tensor: Any) -> int:
        """Returns the parameter's place in the current program's list."""
        place = self._places[id(tensor)]
        if place not in self.program.parameters:
            self.program.parameters.append(place)
        return self.program.parameters.index(place)

    def value_of(self, tensor: Any) -> Value:
        value = self.known_value(tensor)
        if value is None:
            return self._unowned(tensor)
        if value.program is self.program:
            return value
        if value not in self.program.imports:
            local = self.new_value(self.add_step("input", index=len(self.program.imports)), tensor)
            local.contents = value.contents
            self.program.imports[value] = local
        return self.program.imports[value]

    def _unowned(self, tensor: Any) -> Value:
        if self.is_parameter(tensor):
            index = self.parameter_of(tensor)
            # ZeRO-3 gathers a parameter for the module whose code uses it.
            if index not in self._open_modules[-1].facts["parameters"]:
                self._open_modules[-1].facts["parameters"].append(index)
        if id(tensor) not in self.program.unowned:
            if self.is_parameter(tensor):
                step = self.add_step("parameter", parameters=[self.parameter_of(tensor)])
            else:
                step = self.add_step("constant")
                self._constants.append(tensor)
            step.has_graph = True
            value = self.program.unowned[id(tensor)] = self.new_value(step, tensor)
            value.type_rule = "weights" if tensor.dtype == TRACED_DTYPE else "fp32"
            value.contents = None if tensor.is_meta else tensor
        return self.program.unowned[id(tensor)]

    def stated_type(self, dtype: Any) -> str | Value:
        """Returns the rule for a type that the code names, as in `x.float()` or `x.to(query.dtype)`."""
        if dtype != TRACED_DTYPE:
            return "fp32"
        source = self.type_source
        if source is None:
            return "weights"
        rule: str | Value = source if source.program is self.program else self.program.imports.get(source, "weights")
        return rule
