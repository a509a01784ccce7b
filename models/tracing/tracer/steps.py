"""One forward pass at one shape, as it is recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# The model is built in this type. The planner works out the types of other precisions from the rules of the steps.
TRACED_DTYPE = torch.bfloat16

Json = dict[str, Any]


class UntraceableError(Exception):
    """Its message finishes the sentence "The model cannot be traced, because ..."."""


@dataclass(frozen=True)
class Shape:
    samples: int
    length: int


@dataclass
class Call:
    """An operator and its arguments, with a Value in place of each tensor."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Json


@dataclass(eq=False)
class Value:
    """A tensor between two writes to it. It holds no reference to the tensor, whose death is recorded."""

    program: Program
    index: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    shares: Value | None = None  # It is a view of this value, or what a write in place made of it.
    is_view: bool = False
    # A float's type is "promoted" from the inputs', "fp32", that of the "weights", or that of another value.
    type_rule: str | Value = "promoted"
    # Only what does not depend on the weights has contents. They are a tensor, or the call and output that make one.
    contents: Any = None
    freed_at: int | None = None  # This is the index of a step.

    @property
    def is_float(self) -> bool:
        return bool(self.dtype.is_floating_point or self.dtype.is_complex)


@dataclass(eq=False)
class Step:
    kind: str
    site: int  # It is the same wherever the same line of the model's code takes the same step.
    inputs: list[Value | None] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    facts: Json = field(default_factory=dict)  # These are the same at every shape.
    counts: dict[str, int] = field(default_factory=dict)  # These may depend on the shape.
    call: Call | None = None
    temporaries: list[Any] = field(default_factory=list)  # A function's own backward pass takes these.
    callee: Program | None = None
    has_graph: bool = True


@dataclass(eq=False)
class Program:
    """The steps of one layer, or of all that lies around the layers."""

    steps: list[Step] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    imports: dict[Value, Value] = field(default_factory=dict)  # from the outer program's values to its own
    results: list[Value] = field(default_factory=list)
    side_results: list[Value] = field(default_factory=list)  # The layer keeps these somewhere, and returns none.
    parameters: list[int] = field(default_factory=list)  # Each is a place in the model's list.
    unowned: dict[int, Value] = field(default_factory=dict)  # These are parameters and constants, by their ids.
    is_routed: bool = False  # Python chose among modules by values that depend on the weights.


def leaves(nested: Any, kind: Any) -> Iterator[Any]:
    """PyTorch's own tree functions make reference cycles, which would keep tensors alive."""
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(item, kind)


def replaced(nested: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(nested, kind):
        return replace(nested)
    if type(nested) in (list, tuple):
        return type(nested)([replaced(item, kind, replace) for item in nested])
    if type(nested) is dict:
        return {key: replaced(item, kind, replace) for key, item in nested.items()}
    return nested


def blank(value: Value) -> Any:
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
