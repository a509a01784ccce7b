"""Records PyTorch's operators, as they are once composite functions have been taken apart."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .contents import Evaluation, depends_on_weights
from .recorder import Recorder
from .steps import Call, Value, leaves, replaced

aten = torch.ops.aten

# Each product's first factor is at this place among its tensors.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "grouped_mm_fallback": 0, "addmm": 1, "baddbmm": 1}
# These are from "CUDA Op-Specific Behavior" in the documentation of torch.amp, by the names that reach the dispatcher.
_LOWERED = {"mm", "bmm", "mv", "addmm", "baddbmm", "convolution"}
_RAISED = {
    *("acos", "asin", "cosh", "cumprod", "cumsum", "erfinv", "exp", "expm1", "linalg_vector_norm", "log", "log10"),
    *("log1p", "log2", "_log_softmax", "logsumexp", "native_group_norm", "native_layer_norm", "pow", "prod"),
    *("reciprocal", "rsqrt", "sinh", "softplus", "sum", "tan"),
}
_VIEWS = {"_unsafe_view", "_reshape_alias"}


def _is_for_the_device(tensors: list[Any], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return any(tensor.is_meta for tensor in tensors) or (device is not None and device.type == "meta")


def _needs_contents(function: Any, tensors: list[Any], kwargs: dict[str, Any]) -> bool:
    if function is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors[1:])
    if function is aten._to_copy.default:
        return bool(kwargs.get("device", torch.device("meta")).type == "cpu")
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.dynamic_output_shape in function.tags or torch.Tag.data_dependent_output in function.tags


def _promotion(inputs: list[Value]) -> Any:
    floats = [value for value in inputs if value.is_float]
    dtypes = {value.dtype for value in floats if value.shape} or {value.dtype for value in floats}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32 if dtypes else None


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


_layouts_of_results: dict[tuple[Any, str], tuple[Any, ...]] = {}


def _run(function: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
    """Many meta kernels are written in Python and take a millisecond, so the layout of a new result is remembered."""
    if function.is_view:
        return function(*args, **kwargs)
    key = function, repr(replaced((tuple(args), kwargs), torch.Tensor, _layout))
    if key in _layouts_of_results:
        shape, strides, dtype = _layouts_of_results[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = function(*args, **kwargs)
    given = [tensor.untyped_storage()._cdata for tensor in tensors]
    if isinstance(result, torch.Tensor) and result.is_meta and result.untyped_storage()._cdata not in given:
        _layouts_of_results[key] = _layout(result)
    return result


class Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        if recorder.is_paused:
            return function(*args, **kwargs)
        with recorder.paused():
            tensors = list(leaves((args, kwargs), torch.Tensor))
            if not _is_for_the_device(tensors, kwargs):
                # LayerDrop leaves a layer out where this draw is low. The peak is in a pass that runs them all.
                return torch.ones(args[0]) if function is aten.rand.default else function(*args, **kwargs)
            call = Call(function, *replaced((tuple(args), kwargs), torch.Tensor, recorder.value_of))
            if not _needs_contents(function, tensors, kwargs):
                result = _run(function, args, kwargs, tensors)
            else:
                evaluation = Evaluation()
                result = evaluation.of_call(call)
                recorder.program.is_routed |= (
                    evaluation.used_weights and function is not aten._local_scalar_dense.default
                )
                if function is aten._to_copy.default or not isinstance(result, torch.Tensor | tuple):
                    return result
                result = replaced(result, torch.Tensor, lambda real: torch.empty_like(real, device="meta"))
            self._record(call, tensors, list(leaves(result, torch.Tensor)))
            return result

    def _record(self, call: Call, tensors: list[Any], results: list[Any]) -> None:
        recorder = self._recorder
        name = call.function.overloadpacket.__name__
        inputs = list(leaves((call.args, call.kwargs), Value))
        is_cast = name == "_to_copy" and inputs[0].is_float and results[0].is_floating_point() and tensors[0].is_meta
        is_cast = is_cast and inputs[0].dtype != results[0].dtype
        kind = "cast" if is_cast else "softmax" if name == "_softmax" else "operator"
        # A product views and copies each of its factors. Which copies it skips for one sample cannot be told apart.
        stem = "view" if name in _VIEWS else name
        recorder.operators_of_call[stem] += stem != "clone"
        step = recorder.add_step(kind, inputs, f"{stem} {recorder.operators_of_call[stem]}")
        step.call = call
        if not recorder.autocast_is_off and (name in _LOWERED or name in _RAISED):
            step.facts["autocast"] = "lower" if name in _LOWERED else "raise"
        if name in _PRODUCTS:
            step.counts["terms"] = inputs[_PRODUCTS[name]].shape[-1]
        if name == "convolution":
            step.counts["terms"] = math.prod(inputs[1].shape[1:])

        storages = {tensor.untyped_storage()._cdata: value for tensor, value in zip(tensors, inputs, strict=True)}
        uses_weights = any(map(depends_on_weights, inputs))
        for place, tensor in enumerate(results):
            is_written = any(tensor is other for other in tensors)
            if is_written and recorder.is_parameter(tensor):
                continue
            value = recorder.add_output(step, tensor)
            value.shares = inputs[0] if is_written else storages.get(tensor.untyped_storage()._cdata)
            value.is_view = value.shares is not None and not is_written
            if value.is_float and (tensor.dtype != _promotion(inputs) or call.kwargs.get("dtype") is not None):
                value.type_rule = recorder.stated_type(tensor.dtype)
            if not (value.is_float and uses_weights):
                value.contents = call, place
            if is_written and tensor._base is not None and recorder.known_value(tensor._base) is not None:
                self._write_through(tensor._base, value)

    def _write_through(self, base: Any, written: Value) -> None:
        """A write to a view makes a new value of its base too, whose backward pass copies the whole gradient."""
        recorder = self._recorder
        before = recorder.value_of(base)
        step = recorder.add_step("write_through", [before, written])
        value = recorder.add_output(step, base)
        value.shares = before
        value.contents = None if depends_on_weights(written) else before.contents
