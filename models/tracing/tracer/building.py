"""Builds transformers' model for a config, with no weights and no code from anywhere else."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from .steps import TRACED_DTYPE, Json, UntraceableError

# These would have transformers fetch a kernel or a quantiser, and change no shape.
_IGNORED_KEYS = re.compile(r"_?(attn|experts)_implementation.*|quantization_config|auto_map")


@dataclass
class Built:
    model: Any
    parameters: list[Any]
    frozen: list[bool]  # for each parameter
    embedding: Any
    head: Any
    sources: list[ModuleType]  # These define its modules.
    plain_token_id: int  # It is no special token.
    # Recording finds these subclasses of Linear, whose result is no single tensor that an adapter could add to.
    unadaptable_types: set[type] = field(default_factory=set)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()


def linear_widths(module: Any) -> tuple[int, int] | None:
    """Returns the input's and the output's width, for the modules that peft and bitsandbytes take to be linear."""
    if isinstance(module, torch.nn.Linear):
        return module.weight.shape[1], module.weight.shape[0]
    return (module.weight.shape[0], module.weight.shape[1]) if isinstance(module, Conv1D) else None


def is_plain_linear(module: Any) -> bool:
    """bitsandbytes replaces only these, and no subclass of Linear."""
    return type(module) is torch.nn.Linear or isinstance(module, Conv1D)


def _without_ignored_keys(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if not _IGNORED_KEYS.fullmatch(key)}
    return {key: _without_ignored_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _auto_class(config: Json) -> Any:
    family = config["model_type"]
    library = f"transformers {transformers.__version__}"
    if family not in transformers.CONFIG_MAPPING:
        remote = ", and the code that comes with the model is never run" if "auto_map" in config else ""
        raise UntraceableError(f"{library} has no such family{remote}")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    with_towers = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)
    named = config.get("architectures") or ([with_towers] if "vision_config" in config else [])
    if with_towers and (causal is None or with_towers in named):
        return transformers.AutoModelForImageTextToText
    if causal is None:
        raise UntraceableError(f"{library} has no causal language model of that family")
    return transformers.AutoModelForCausalLM


def build(config: Json, attention: str = "eager") -> Built:
    auto_class = _auto_class(config)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(_without_ignored_keys(config), file)
        file.flush()
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_json_file(file.name)
    with torch.device("meta"):
        model = auto_class.from_config(
            settings, dtype=TRACED_DTYPE, attn_implementation=attention, trust_remote_code=False
        ).train()
    # A few models make parameters with calls that ignore the default device, and those would not be recorded.
    for parameter in model.parameters():
        if not parameter.is_meta:
            empty = torch.empty_like(parameter, device="meta")
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(empty, parameter.requires_grad))
    frozen = [not parameter.requires_grad for parameter in model.parameters()]
    # A graph would keep alive what it saves, and hide when Python lets go of it.
    model.requires_grad_(False)
    names = {type(module).__module__ for module in model.modules()}
    special = {
        value
        for key, value in vars(model.config.get_text_config()).items()
        if key.endswith("token_id") and isinstance(value, int)
    }
    return Built(
        model,
        list(model.parameters()),
        frozen,
        model.get_input_embeddings(),
        model.get_output_embeddings(),
        [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")],
        next(token_id for token_id in range(3, 100) if token_id not in special),
    )


def find_layers(model: Any) -> list[Any]:
    """Returns the modules that transformers checkpoints and FSDP wraps, or else the members of the largest list."""
    unsplit = set(getattr(model, "_no_split_modules", None) or ())
    found: list[Any] = []

    def search(module: Any, is_layer: Any) -> None:
        for child in module.children():
            if not is_layer(child):
                search(child, is_layer)
            elif not any(child is layer for layer in found):
                found.append(child)

    search(model, lambda module: isinstance(module, GradientCheckpointingLayer))
    if not found:
        search(model, lambda module: type(module).__name__ in unsplit)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return found or list(max(lists, key=lambda each: sum(one.numel() for one in each.parameters()), default=[]))
