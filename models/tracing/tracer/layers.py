"""Records each distinct layer as a program of its own, and passes over the layers that are like it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .recorder import Recorder
from .steps import Program, Step, Value, blank, leaves, replaced

_PLAIN = (bool, int, str, type(None))


# Each is the place of an index among a layer's own, what was added to it, a method of int, its argument and its result.
_Question = tuple[int, int, str, Any, Any]
_questions: list[_Question] = []


class _LayerIndex(int):
    """Notes what a layer's code asks about its place in the model."""

    place = 0
    added = 0
    __hash__ = int.__hash__

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        moved = _LayerIndex(int(self) + other)
        moved.place, moved.added = self.place, self.added + other
        return moved


def _noting(name: str) -> Callable[[_LayerIndex, Any], Any]:
    def method(self: _LayerIndex, other: Any) -> Any:
        answer = getattr(int, name)(self, other)
        _questions.append((self.place, self.added, name, other, answer))
        return answer

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv", "sub"):
    setattr(_LayerIndex, f"__{_name}__", _noting(f"__{_name}__"))


def _what_decides(value: Any) -> Any:
    """A float changes what a layer does only by being zero, as a rate of dropout may be."""
    return value != 0 if type(value) is float else repr(value)


def _signature_of(layer: Any, index: int, layer_count: int, indices: list[int]) -> Any:
    """Returns all that could make this layer run differently from another, but for its arguments and its `indices`."""
    parts: list[Any] = []
    for module in layer.modules():
        parts.append(type(module))
        for name, value in vars(module).items():
            if type(value) is int and name.endswith(("_idx", "_index", "_layer", "layer_id", "layer_number")):
                watched = vars(module)[name] = _LayerIndex(value)
                watched.place = len(indices)
                indices.append(value)
            elif type(value) in _PLAIN or type(value) is float:
                parts.append(_what_decides(value))
            elif name == "config":
                lists = [each for each in vars(value).values() if isinstance(each, list) and len(each) == layer_count]
                parts += [
                    _what_decides(each[index]) for each in lists if type(each[index]) is not int or each[index] != index
                ]
    return (*parts, *(tuple(parameter.shape) for parameter in layer.parameters()))


@dataclass
class _Recorded:
    """Says how to call a recorded layer's program in place of another layer."""

    program: Program
    questions: set[_Question]
    argument_places: list[int]  # of its imports, among the tensors that it is given
    parameter_places: list[int]  # among the layer's own
    returned: Any  # This has a result of the program, or a place among the arguments, for each tensor.


@dataclass
class _Argument:
    place: int


def _description(nested: Any, own_index: int | None) -> Any:
    if isinstance(nested, torch.Tensor):
        return tuple(nested.shape), nested.stride(), nested.dtype
    if isinstance(nested, dict):
        return tuple((key, _description(item, own_index)) for key, item in nested.items())
    if isinstance(nested, list | tuple):
        return tuple(_description(item, own_index) for item in nested)
    if type(nested) is int and nested == own_index:
        return _LayerIndex
    return nested if type(nested) in _PLAIN else type(nested)


def _is_plain(nested: Any) -> bool:
    if type(nested) in (list, tuple):
        return all(map(_is_plain, nested))
    return isinstance(nested, torch.Tensor) or type(nested) in _PLAIN


class Layers:
    def __init__(self, layers: list[Any], parameters: list[Any]) -> None:
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        self.indices = {id(layer): index for index, layer in enumerate(layers)}
        self.own_parameters = [[places[id(parameter)] for parameter in layer.parameters()] for layer in layers]
        self._owners = Counter(place for own in self.own_parameters for place in own)
        signatures: dict[Any, int] = {}
        self._own_indices: list[list[int]] = [[] for _ in layers]
        self._kinds = [
            signatures.setdefault(_signature_of(layer, index, len(layers), self._own_indices[index]), len(signatures))
            for index, layer in enumerate(layers)
        ]
        self._parameters = parameters
        self._recorded: dict[Any, list[_Recorded]] = defaultdict(list)

    def call(self, recorder: Recorder, layer: Any, arguments: Any, run: Callable[[], Any]) -> Any:
        index = self.indices[id(layer)]
        with recorder.paused():
            tensors = list(leaves(arguments, torch.Tensor))
            ids = [id(tensor) for tensor in tensors]
            values = [recorder.known_value(tensor) for tensor in tensors]
            repeats = tuple(ids.index(each) if value else -1 for each, value in zip(ids, values, strict=True))
            # A layer is given its index to find its place in a cache, or its own part of what layers share.
            shares = any(self._owners[place] > 1 for place in self.own_parameters[index])
            key = self._kinds[index], _description(arguments, None if shares else index), repeats
            step = recorder.add_step("layer", layer=index)
            for recorded in self._recorded[key]:
                if self._answers_alike(index, recorded.questions):
                    return self._repeat(recorder, step, recorded, tensors)

        program = step.callee = recorder.program = Program()
        # A checkpoint keeps every argument, whether or not the layer uses it.
        with recorder.paused():
            for tensor in [tensor for tensor, value in zip(tensors, values, strict=True) if value]:
                recorder.value_of(tensor)
        _questions.clear()
        result = run()
        with recorder.paused():
            self._reach_unchosen_experts(recorder, index, result)
            live = recorder.take_live_tensors(program)
            returned = {id(tensor): value for tensor, value in live}
            program.results = [value for _, value in live]
            recorder.program = recorder.outer
            step.inputs = list(program.imports)
            step.facts["parameters"] = program.parameters
            for tensor, value in live:
                recorder.add_output(step, tensor).contents = None if value.is_float else value.contents

            own = self.own_parameters[index]
            result_ids = {id(tensor) for tensor in leaves(result, torch.Tensor)}
            base_ids = {id(tensor._base) for tensor in leaves(result, torch.Tensor)}
            program.side_results = [value for key, value in returned.items() if key not in result_ids | base_ids]
            # A layer that keeps a tensor for later, or takes one that it was not given, is run each time.
            step.facts["has_side_values"] = bool(program.side_results or set(program.imports) - set(values))
            is_closed = result_ids <= {*returned, *ids} and set(program.parameters) <= set(own) and _is_plain(result)
            if is_closed and not step.facts["has_side_values"]:
                recorded = _Recorded(
                    program,
                    set(_questions),
                    [values.index(value) for value in program.imports],
                    [own.index(place) for place in program.parameters],
                    replaced(result, torch.Tensor, lambda one: returned.get(id(one)) or _Argument(ids.index(id(one)))),
                )
                self._recorded[key].append(recorded)
        return result

    def _answers_alike(self, index: int, questions: set[_Question]) -> bool:
        own = self._own_indices[index]
        return all(
            getattr(int, name)(own[place] + added, other) == answer for place, added, name, other, answer in questions
        )

    def _repeat(self, recorder: Recorder, step: Step, recorded: _Recorded, tensors: list[Any]) -> Any:
        own = self.own_parameters[step.facts["layer"]]
        step.callee = recorded.program
        step.inputs = [recorder.known_value(tensors[place]) for place in recorded.argument_places]
        step.facts |= {"parameters": [own[place] for place in recorded.parameter_places], "has_side_values": False}
        made = {value: blank(value) for value in recorded.program.results}
        for tensor in made.values():
            recorder.add_output(step, tensor)
        result = replaced(recorded.returned, Value, made.get)
        return replaced(result, _Argument, lambda argument: tensors[argument.place])

    def _reach_unchosen_experts(self, recorder: Recorder, index: int, result: Any) -> None:
        """Other tokens would choose the experts that these did not, so those get gradients too."""
        if not recorder.program.is_routed:
            return
        hidden = next(leaves(result, torch.Tensor))
        for place in self.own_parameters[index]:
            if place not in recorder.program.parameters:
                before = recorder.value_of(hidden)
                step = recorder.add_step("function", [before, recorder.value_of(self._parameters[place])], saved=[])
                recorder.add_output(step, hidden).shares = before
