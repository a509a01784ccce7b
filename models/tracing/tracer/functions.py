"""Records the functions that the planner has rules of its own for, and those that never reach the dispatcher."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .attention import add_attention_step
from .recorder import Recorder
from .steps import TRACED_DTYPE, Value, leaves

Tensor = torch.Tensor


class Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        # For each function, these are the lines that read a tensor's type, latest last.
        self._types_read: dict[Any, dict[int, Value | None]] = defaultdict(dict)
        self._last_type_read: Value | None = None
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.requires_grad.__get__: self._requires_grad,
            Tensor.tolist: self._to_list,
            functional.dropout: self._dropout,
            functional.cross_entropy: self._cross_entropy,
            functional.scaled_dot_product_attention: self._attention,
            **dict.fromkeys((Tensor.to, Tensor.float, Tensor.type, Tensor.type_as), self._cast),
            **dict.fromkeys((torch.tensor, torch.as_tensor), self._literal),
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        caller = sys._getframe(1)
        if function == Tensor.dtype.__get__:
            if args[0].dtype == TRACED_DTYPE:
                reads = self._types_read[caller.f_code]
                reads.pop(caller.f_lineno, None)
                self._last_type_read = reads[caller.f_lineno] = recorder.known_value(args[0])
            return args[0].dtype
        recorder.operators_of_call.clear()
        recorder.type_source = self._type_source(caller, function, args, kwargs)
        handler = self._handlers.get(function)
        return handler(function, *args, **kwargs) if handler else function(*args, **kwargs)

    def _type_source(self, caller: Any, function: Any, args: Any, kwargs: Any) -> Value | None:
        """A type is only a name, so it is taken to come from a read on the same line, or else from the latest."""
        if TRACED_DTYPE not in leaves((args, kwargs), torch.dtype):
            for tensor in leaves(args[1:] if function in (Tensor.to, Tensor.type_as) else args, Tensor):
                if tensor.dtype == TRACED_DTYPE:
                    return self._recorder.known_value(tensor)
            return self._last_type_read
        reads = self._types_read[caller.f_code]
        if caller.f_lineno in reads:
            return reads.pop(caller.f_lineno)
        return next(reversed(reads.values()), self._last_type_read)

    def _requires_grad(self, _: Any, tensor: Any) -> bool:
        """No graph is built here, but code that asks is to take the path that it takes in training."""
        return bool(torch.is_grad_enabled() and tensor.is_floating_point())

    def _to_list(self, _: Any, tensor: Any) -> Any:
        return tensor.cpu().tolist()

    def _literal(self, function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.pop("device", None)
        made = function(data, *args, **kwargs)
        return made if device is None else made.to(device)

    def _cast(self, function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """A cast that does nothing in the traced type may do something in another."""
        result = function(tensor, *args, **kwargs)
        names_type = function is Tensor.float or any(True for _ in leaves((args, kwargs), (torch.dtype, Tensor)))
        if result is not tensor or not (names_type and tensor.is_meta and tensor.is_floating_point()):
            return result
        recorder = self._recorder
        with recorder.paused():
            source = recorder.value_of(tensor)
            result = tensor.detach()
            value = recorder.add_output(recorder.add_step("cast", [source]), result)
            value.shares, value.contents = source, source.contents
            value.type_rule = recorder.stated_type(tensor.dtype)
        return result

    def _dropout(self, _: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if p == 0 or not training:
            return input
        recorder = self._recorder
        with recorder.paused():
            result = torch.empty_like(input)
            recorder.add_output(recorder.add_step("dropout", [recorder.value_of(input)], dropout=p), result)
        return result

    def _cross_entropy(self, function: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if input.dim() != 2 or kwargs.get("reduction") == "none":
            return function(input, *args, **kwargs)
        recorder = self._recorder
        with recorder.paused():
            result = input.new_empty(())
            step = recorder.add_step("cross_entropy", [recorder.value_of(input)])
            step.counts["terms"] = input.shape[1]
            recorder.add_output(step, result)
        return result

    def _attention(
        self,
        _: Any,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *__: Any,
        **___: Any,
    ) -> Any:
        recorder = self._recorder
        with recorder.paused():
            # The flash kernel lays its output out as the queries are, and the other kernels token by token.
            result = query.new_empty((*query.shape[:-1], value.shape[-1]))
            if attn_mask is not None or not query.is_contiguous():
                result = result.transpose(-2, -3).contiguous().transpose(-2, -3).detach()
            step = add_attention_step(recorder, "sdpa", [query, key, value, attn_mask, None], dropout_p)
            recorder.add_output(step, result)
        return result
