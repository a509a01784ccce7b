"""Asks autograd what an operator saves, and what its backward pass allocates, for each input by itself.

The planner can then play any mix of frozen and trained weights from one trace.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .steps import Call, Step, Value, blank, leaves, replaced


@dataclass(frozen=True)
class Allocation:
    elements: int
    element_bytes: int  # It is 0 for the type of the gradient.


@dataclass
class Gradient:
    input: int
    saved: list[int] = field(default_factory=list)  # These are places among the inputs, and then the outputs.
    saved_copies: list[Allocation] = field(default_factory=list)
    temporaries: list[Allocation] = field(default_factory=list)  # These are alive at the peak, beside the result.
    result: Allocation | None = None  # Without one, it is the output's gradient or a view of that.
    is_view: bool = False


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Allocations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, existing: list[Any]) -> None:
        super().__init__()
        self._existing = set(map(_storage_of, existing))
        self.live: dict[int, tuple[int, int, Any]] = {}
        self.at_peak: list[tuple[int, int, Any]] = []
        self._count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in leaves(result, torch.Tensor):
            key = _storage_of(tensor)
            if key not in self._existing and key not in self.live:
                self._count += 1
                self.live[key] = self._count, tensor.untyped_storage().nbytes(), tensor.dtype
                weakref.finalize(tensor.untyped_storage(), self.live.pop, key)
        self.at_peak = max(list(self.live.values()), self.at_peak, key=lambda all: sum(each[1] for each in all))
        return result


def _probe(call: Call, place: int) -> Gradient | None:
    inputs: list[Any] = []

    def make(value: Value) -> Any:
        tensor = blank(value).requires_grad_(len(inputs) == place)
        # A leaf may not be written to.
        inputs.append(tensor.clone() if call.function._schema.is_mutable and not inputs else tensor)
        return inputs[-1]

    args, kwargs = replaced((call.args, call.kwargs), Value, make)
    saved: list[Any] = []

    def pack(tensor: Any) -> Any:
        saved.append(tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        outputs = list(leaves(call.function(*args, **kwargs), torch.Tensor))
    differentiable = [output for output in outputs if output.grad_fn is not None]
    if not differentiable:
        return None

    def allocation(size_bytes: int, dtype: Any) -> Allocation:
        if dtype.itemsize > 4 and (dtype.is_complex or dtype.is_floating_point):
            return Allocation(size_bytes // 4, 4)
        return Allocation(size_bytes // dtype.itemsize, 0 if dtype == differentiable[0].dtype else dtype.itemsize)

    gradient = Gradient(place)
    storages = [_storage_of(tensor) for tensor in (*inputs, *outputs)]
    for tensor in saved:
        if _storage_of(tensor) in storages:
            gradient.saved.append(storages.index(_storage_of(tensor)))
        elif tensor.dim():
            gradient.saved_copies.append(allocation(tensor.untyped_storage().nbytes(), tensor.dtype))

    node = differentiable[0].grad_fn
    incoming = [torch.empty(output.shape, dtype=output.dtype, device="meta") for output in differentiable]
    with torch.no_grad(), _Allocations([*inputs, *outputs, *saved, *incoming]) as made:
        results = node(*incoming)
    edges = zip(results if isinstance(results, tuple) else [results], node.next_functions, strict=True)
    result = next(each for each, (edge, _) in edges if edge is not None)
    if result is None:
        return None
    own = made.live.get(_storage_of(result))
    gradient.result = allocation(*own[1:]) if own else None
    gradient.is_view = result._base is not None
    gradient.temporaries = [allocation(*each[1:]) for each in made.at_peak if each != own]
    if own and own not in made.at_peak:
        gradient.temporaries.remove(max(gradient.temporaries, key=lambda each: each.elements))
    return gradient


def temporaries_of(backward: Callable[[], Any], existing: list[Any]) -> list[Allocation]:
    """Runs a function's own backward pass, and returns what is alive at its peak, but for one result."""
    with torch.no_grad(), _Allocations(existing) as made:
        backward()
    return [
        Allocation(size_bytes // dtype.itemsize, 0 if dtype == existing[0].dtype else dtype.itemsize)
        for _, size_bytes, dtype in made.at_peak[:-1]
    ]


class Gradients:
    def __init__(self) -> None:
        self._known: dict[Any, list[Gradient]] = {}

    def of(self, step: Step) -> list[Gradient]:
        places = [place for place, value in enumerate(step.inputs) if value and value.is_float]
        if not step.has_graph or not any(value.is_float for value in step.outputs):
            return []

        def like(place: int) -> Allocation:
            value = step.inputs[place]
            return Allocation(math.prod(value.shape) if value else 0, 0)

        if step.kind == "write_through":
            return [Gradient(0, result=like(0)), Gradient(1, result=like(1))]
        if step.kind == "function":
            saved = step.facts["saved"]
            arguments = [place for place in places if place > 0 and place not in saved]
            return [Gradient(0), *(Gradient(place, saved, [], step.temporaries, like(place)) for place in arguments)]
        if step.kind != "operator" or step.call is None:
            return []
        # These may have hundreds of inputs, whose gradients are all views.
        if step.call.function in (torch.ops.aten.cat.default, torch.ops.aten.stack.default):
            return [Gradient(place, is_view=True) for place in places]
        call = step.call
        key = call.function, repr(replaced((call.args, call.kwargs), Value, lambda one: (one.shape, one.dtype)))
        if key not in self._known:
            self._known[key] = [gradient for place in places if (gradient := self._probed(step, call, place))]
        return self._known[key]

    @staticmethod
    def _probed(step: Step, call: Call, place: int) -> Gradient | None:
        try:
            return _probe(call, place)
        except (NotImplementedError, RuntimeError):
            # Indexing by a mask cannot run without contents. Such an operator saves its other inputs.
            value = step.inputs[place]
            others = [other for other in range(len(step.inputs)) if other != place]
            return Gradient(place, others, result=Allocation(math.prod(value.shape) if value else 0, 0))
