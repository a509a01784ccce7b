"""Works out a tensor's contents on the CPU, where the model's Python asks for them.

Token ids, positions and masks have their real contents. Whatever depends on the weights reads as zeros, so a router
sends every token to the same experts, which is the routing that takes the most memory.
"""

from typing import Any

import torch

from .steps import Call, Value, replaced


def depends_on_weights(value: Value) -> bool:
    return value.contents is None and value.is_float


class Evaluation:
    def __init__(self) -> None:
        self.used_weights = False
        self._known: dict[Value, Any] = {}

    def of_value(self, value: Value) -> Any:
        if value.contents is None:
            self.used_weights |= value.is_float
            return torch.zeros((), dtype=value.dtype).expand(value.shape)
        if isinstance(value.contents, torch.Tensor):
            return value.contents
        if value not in self._known:
            call, output = value.contents
            result = self.of_call(call)
            self._known[value] = result if isinstance(result, torch.Tensor) else result[output]
        return self._known[value]

    def of_call(self, call: Call) -> Any:
        args = list(replaced(call.args, Value, self.of_value))
        kwargs = replaced(call.kwargs, Value, self.of_value)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if call.function._schema.is_mutable:
            args[0] = args[0].clone()
        # The CPU has no histogram of integers, and a view may need the strides that the tensor had when it was traced.
        if call.function is torch.ops.aten.histc.default:
            return call.function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if call.function in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            return args[0].reshape(args[1])
        return call.function(*args, **kwargs)
