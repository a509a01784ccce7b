"""Stands in for transformers' attention and masks, whose memory depends on the kernel that a job chooses."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .recorder import Recorder
from .steps import Step


def add_attention_step(recorder: Recorder, kind: str, tensors: list[Any], dropout: float) -> Step:
    """Takes the queries, keys, values, mask and bias."""
    query, key, value = tensors[:3]
    step = recorder.add_step(
        kind,
        [None if tensor is None else recorder.value_of(tensor) for tensor in tensors],
        heads=query.shape[-3],
        kv_heads=key.shape[-3],
        head_width=query.shape[-1],
        value_width=value.shape[-1],
        dropout=float(dropout),
        query_is_head_major=query.is_contiguous(),
        keys_are_head_major=key.is_contiguous() and value.is_contiguous(),
    )
    step.counts = {"samples": math.prod(query.shape[:-3]), "queries": query.shape[-2], "keys": key.shape[-2]}
    return step


def attention_around(recorder: Recorder, eager: Callable[..., Any]) -> Callable[..., Any]:
    """The model's own eager attention is recorded in full, between two steps that let a fused kernel replace it."""

    def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
        names = ("query", "key", "value", "attention_mask")
        with recorder.paused():
            tensors = [args[place] if place < len(args) else kwargs.get(name) for place, name in enumerate(names)]
            step = add_attention_step(
                recorder, "attention", [*tensors, kwargs.get("position_bias")], kwargs.get("dropout") or 0
            )
            step.facts["needs_eager_or_flash"] = any(kwargs.get(name) is not None for name in ("softcap", "s_aux"))
            del tensors
        result = eager(module, *args, **kwargs)
        with recorder.paused():
            recorder.add_step("end_of_attention", [recorder.value_of(result[0])])
        return result

    return attend


def mask_maker(recorder: Recorder, is_padded: bool, is_eager: bool) -> Callable[..., Any]:
    """Returns a function for transformers' table of masks. The planner decides whether the mask is built."""

    def make(**given: Any) -> Any:
        may_skip = given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip", False)
        window = given.get("local_size") or 0
        if not is_eager and may_skip and not is_padded and not window:
            return None
        with recorder.paused():
            queries = given["q_length"] if "q_length" in given else len(given["cache_position"])
            dtype = given.get("dtype", torch.float32) if is_eager else torch.bool
            mask = torch.empty(given["batch_size"], 1, queries, given["kv_length"], dtype=dtype, device="meta")
            step = recorder.add_step("mask", window=window, is_always_built=not may_skip)
            recorder.add_output(step, mask).type_rule = recorder.stated_type(dtype)
        return mask

    return make
