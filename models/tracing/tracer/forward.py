"""Runs the model once, with all that records it in place."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import masking_utils

from .attention import attention_around, mask_maker
from .building import Built, is_plain_linear, linear_widths
from .functions import Functions
from .gradients import temporaries_of
from .layers import Layers
from .operators import Operators
from .recorder import Recorder
from .steps import Program, Shape, UntraceableError, leaves


class _Modules:
    """Stands in for the call of every module."""

    def __init__(self, built: Built, layers: Layers, recorder: Recorder) -> None:
        self._built, self._layers, self._recorder = built, layers, recorder
        self._call = torch.nn.Module.__call__

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.is_paused:
            return self._call(module, *args, **kwargs)
        if id(module) in self._layers.indices and recorder.program is recorder.outer:
            return self._layers.call(recorder, module, (args, kwargs), lambda: self._with_hooks(module, args, kwargs))
        widths = linear_widths(module) if len(args) == 1 else None
        if widths and is_plain_linear(module):
            return self._linear(module, args[0], widths)
        result = self._with_hooks(module, args, kwargs)
        if widths and isinstance(result, torch.Tensor):
            self._add_adapter(module, args[0], result)
        elif widths:
            self._built.unadaptable_types.add(type(module))
        if module is self._built.embedding:
            with recorder.paused():
                before = recorder.value_of(result)
                recorder.add_output(recorder.add_step("embedded", [before]), result).shares = before
        return result

    def _with_hooks(self, module: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        with recorder.paused():
            entry = recorder.add_step("enter", self._first_float((args, kwargs)), parameters=[])
            if module is self._built.head and linear_widths(module):
                entry.facts |= {"is_head": True, "parameters": self._own_parameters(module)}
        result = recorder.call_module(entry, self._call, module, *args, **kwargs)
        with recorder.paused():
            recorder.add_step("leave", self._first_float(result), parameters=entry.facts["parameters"])
        return result

    def _first_float(self, nested: Any) -> list[Any]:
        for tensor in leaves(nested, torch.Tensor):
            if tensor.is_floating_point() and self._recorder.known_value(tensor):
                return [self._recorder.value_of(tensor)]
        return []

    def _own_parameters(self, module: Any) -> list[int]:
        return [self._recorder.parameter_of(each) for each in (module.weight, module.bias) if each is not None]

    def _linear(self, module: Any, x: Any, widths: tuple[int, int]) -> Any:
        """Records a linear layer as one step, since a job may quantise or adapt it."""
        recorder = self._recorder
        # The product copies an input whose rows are not evenly spaced.
        rows = x if x.dim() <= 2 else x.reshape(-1, widths[0])
        with recorder.paused():
            step = recorder.add_step("linear", [recorder.value_of(rows)], parameters=self._own_parameters(module))
            step.facts["is_head"] = module is self._built.head
            step.counts["terms"] = widths[0]
            result = x.new_empty((*x.shape[:-1], widths[1]))
            recorder.add_output(step, result)
        return result

    def _add_adapter(self, module: Any, x: Any, result: Any) -> None:
        """A subclass of Linear runs code of its own, after which a job may add an adapter's result."""
        recorder = self._recorder
        with recorder.paused():
            inputs = [recorder.value_of(result), recorder.value_of(x)]
            step = recorder.add_step("adapter", inputs, parameters=self._own_parameters(module))
            recorder.add_output(step, result).shares = inputs[0]


def _custom_function(recorder: Recorder) -> Any:
    """Returns what stands in for `apply` on an autograd function that a model defines."""

    class Context:
        def __init__(self) -> None:
            self.saved_tensors: list[Any] = []

        def save_for_backward(self, *tensors: Any) -> None:
            self.saved_tensors += leaves(tensors, torch.Tensor)

    def apply(cls: Any, *args: Any) -> Any:
        context, parameters = Context(), len(recorder.program.parameters)
        with torch.no_grad():
            result = cls.forward(context, *args)
        if len(recorder.program.parameters) > parameters or not isinstance(result, torch.Tensor):
            raise UntraceableError(f"{cls.__name__} has a backward pass of its own that runs other modules")
        with recorder.paused():
            inputs = [
                recorder.value_of(tensor) for tensor in (result, *leaves(args, torch.Tensor), *context.saved_tensors)
            ]
            saved = list(range(len(inputs) - len(context.saved_tensors), len(inputs)))
            step = recorder.add_step("function", inputs, saved=saved)
            gradient = torch.empty_like(result)
            step.temporaries = temporaries_of(
                lambda: cls.backward(context, gradient), [gradient, *context.saved_tensors]
            )
            recorder.add_output(step, result).shares = inputs[0]
        return result

    return classmethod(apply)


def _weighted_sum(recorder: Recorder) -> Callable[..., Any]:
    """transformers sums the experts' outputs in pieces of a fixed size, which the planner has a rule for."""

    def weighted_sum(rows: Any, weights: Any) -> Any:
        with recorder.paused():
            step = recorder.add_step("weighted_sum", [recorder.value_of(rows), recorder.value_of(weights)])
            step.counts["terms"] = rows.shape[1]
            result = rows.new_empty(rows.shape[0], rows.shape[2])
            recorder.add_output(step, result)
        return result

    return weighted_sum


@contextmanager
def _recording(built: Built, layers: Layers, recorder: Recorder, is_padded: bool) -> Iterator[None]:
    @contextmanager
    def autocast(*_: Any, enabled: bool = True, **__: Any) -> Iterator[None]:
        with mock.patch.object(recorder, "autocast_is_off", not enabled):
            yield

    modules = _Modules(built, layers, recorder)
    masks = {name: mask_maker(recorder, is_padded, name == "eager") for name in ("eager", "sdpa")}
    patches: list[Any] = [
        mock.patch.object(torch.nn.Module, "__call__", lambda one, *args, **kwargs: modules.call(one, args, kwargs)),
        mock.patch.object(torch.autograd.Function, "apply", _custom_function(recorder)),
        mock.patch.object(torch, "autocast", autocast),
        mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, masks),
    ]
    stand_ins: dict[str, Callable[[Any], Any]] = {"maybe_autocast": lambda _: autocast}
    stand_ins["eager_attention_forward"] = lambda eager: attention_around(recorder, eager)
    for source in built.sources:
        found = {name: make(vars(source)[name]) for name, make in stand_ins.items() if name in vars(source)}
        patches += [mock.patch.object(source, name, stand_in) for name, stand_in in found.items()]
    if hasattr(experts := sys.modules.get(f"{transformers.__name__}.integrations.moe"), "_weighted_sum"):
        patches.append(mock.patch.object(experts, "_weighted_sum", _weighted_sum(recorder)))
    with ExitStack() as stack:
        for context in (*patches, Operators(recorder), Functions(recorder)):
            stack.enter_context(context)
        yield


def record(built: Built, layers: Layers, shape: Shape, is_padded: bool) -> Program:
    """Returns the outer program of a forward pass with labels. Its results are the loss and the logits."""
    recorder = Recorder(built.parameters)
    real = {"input_ids": torch.full((shape.samples, shape.length), built.plain_token_id)}
    real["labels"] = real["input_ids"]
    real["attention_mask"] = torch.ones_like(real["input_ids"])
    real["attention_mask"][-1, -1] = int(not is_padded)
    batch = {name: torch.empty_like(tensor, device="meta") for name, tensor in real.items()}
    for name, tensor in batch.items():
        recorder.add_output(recorder.add_step("constant"), tensor).contents = real[name]

    with _recording(built, layers, recorder, is_padded):
        output = built.model(**batch, use_cache=False)
    if getattr(output, "loss", None) is None or getattr(output, "logits", None) is None:
        raise UntraceableError(f"{type(built.model).__name__} returns no loss for its labels")
    recorder.outer.results = [recorder.value_of(output.loss), recorder.value_of(output.logits)]
    recorder.take_live_tensors(recorder.outer)
    return recorder.outer
