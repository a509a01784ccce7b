"""Writes a live trainer down as the files that would build it, so that `check` accounts for each of its settings."""

import collections
import dataclasses
import enum
import importlib.metadata
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from headroom._live.adapters import with_experts_as_modules
from headroom._live.fsdp import accelerate_config, takes_fsdp_from_accelerate

PACKAGES = ["torch", "transformers", "accelerate", "peft", "trl", "deepspeed", "bitsandbytes", "liger-kernel"]
ALLOCATOR_VARIABLES = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
# The model that these describe is already built, and is read itself.
SPENT_ARGUMENTS = {"model_init_kwargs", "ref_model_init_kwargs", "deepspeed"}


def versions() -> dict[str, str]:
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in installed.items() if package}


def base_model_of(trainer: Any) -> Any:
    model = trainer.model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _literal(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return _changed_fields(value)
    if isinstance(value, Mapping):
        return {str(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_literal(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _changed_fields(config: Any) -> dict[str, Any]:
    changed = {}
    for field in dataclasses.fields(config):
        is_secret = field.name.endswith("hub_token")
        if not field.init or is_secret or field.name in SPENT_ARGUMENTS:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = _literal(getattr(config, field.name))
        if value != _literal(default) and value not in ({}, []):
            changed[field.name] = value
    return changed


def _call(name: str, keywords: Mapping[str, Any], *expressions: str) -> str:
    return f"{name}({', '.join([*expressions, *(f'{key}={value!r}' for key, value in keywords.items())])})"


def _weights_dtype(model: Any) -> Any:
    elements: collections.Counter[Any] = collections.Counter()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and "lora_" not in name:
            elements[parameter.dtype] += getattr(parameter, "ds_numel", parameter.numel())
    return elements.most_common(1)[0][0]


def _model_lines(trainer: Any) -> list[str]:
    model = base_model_of(trainer)
    dtype = _weights_dtype(model)
    given = ['"model"', f"dtype={dtype}"]
    quantization: Any = getattr(model.config, "quantization_config", None)
    if isinstance(quantization, transformers.BitsAndBytesConfig):
        keys = ["load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"]
        keys += ["llm_int8_skip_modules", "llm_int8_has_fp16_weight", "llm_int8_enable_fp32_cpu_offload"]
        settings = {key: value for key, value in quantization.to_dict().items() if key in keys and value}
        given.append(f"quantization_config={_call('BitsAndBytesConfig', settings)}")
    keywords = {"attn_implementation": model.config._attn_implementation}
    lines = [f"model = {_call('AutoModelForCausalLM.from_pretrained', keywords, *given)}"]
    is_checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if is_checkpointed and not trainer.args.gradient_checkpointing:
        lines.append("model.gradient_checkpointing_enable()")
    for adapter in list(getattr(trainer.model, "peft_config", {}).values())[:1]:
        settings = with_experts_as_modules(_changed_fields(adapter) | {"r": getattr(adapter, "r", None)})
        lines.append(f"model = get_peft_model(model, {_call(type(adapter).__name__, settings)})")
    return lines


def known_class_of(instance: Any) -> type:
    """Returns the nearest class that is transformers' or TRL's own."""
    return next(kind for kind in type(instance).__mro__ if kind.__module__.startswith(("transformers.", "trl.")))


def _script(trainer: Any) -> str:
    arguments = _changed_fields(trainer.args)
    if trainer.is_deepspeed_enabled:
        arguments["deepspeed"] = "ds_config.json"
    if takes_fsdp_from_accelerate(trainer):
        arguments = {name: value for name, value in arguments.items() if not name.startswith("fsdp")}
    # `accelerate launch` may choose the precision, or torch.compile, where the arguments do not.
    if trainer.accelerator.state.dynamo_plugin.backend.value != "NO":
        arguments["torch_compile"] = True
    if trainer.accelerator.mixed_precision in {"bf16", "fp16"}:
        arguments[trainer.accelerator.mixed_precision] = True
    # TRL turns these on by default, so they are written even when they are off.
    arguments.setdefault("bf16", False)
    arguments["gradient_checkpointing"] = trainer.args.gradient_checkpointing
    given = ["model=model", "args=args"]
    given += [
        f"{name}={name}" for name in ("compute_metrics", "preprocess_logits_for_metrics") if getattr(trainer, name)
    ]
    classes = [known_class_of(trainer.args), known_class_of(trainer)]
    build_arguments, load = [f"args = {_call(classes[0].__name__, arguments)}"], _model_lines(trainer)
    # ZeRO-3 partitions a model as it loads only if the arguments exist by then, and it marks each parameter.
    is_partitioned = any(hasattr(parameter, "ds_numel") for parameter in trainer.model.parameters())
    return "\n".join(
        [
            "import torch",
            "from peft import LoraConfig, get_peft_model",
            "from transformers import AutoModelForCausalLM, BitsAndBytesConfig",
            *(f"from {kind.__module__.partition('.')[0]} import {kind.__name__}" for kind in classes),
            *(
                load + build_arguments
                if trainer.is_deepspeed_enabled and not is_partitioned
                else build_arguments + load
            ),
            f"trainer = {_call(classes[1].__name__, {}, *given)}",
            "trainer.train()\n",
        ]
    )


def node_count(trainer: Any) -> int:
    processes = int(trainer.args.world_size)
    return max(processes // int(os.environ.get("LOCAL_WORLD_SIZE", processes)), 1)


def _launch_script(trainer: Any) -> str:
    lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in ALLOCATOR_VARIABLES if name in os.environ]
    launcher, nodes = "python", node_count(trainer)
    if takes_fsdp_from_accelerate(trainer):
        launcher = f"accelerate launch --config_file accelerate.yaml --num_machines {nodes}"
        launcher += f" --num_processes {trainer.args.world_size}"
    elif torch.distributed.is_available() and torch.distributed.is_initialized():
        launcher = f"torchrun --nnodes {nodes} --nproc_per_node {trainer.args.world_size // nodes}"
    return "\n".join([*lines, f"{launcher} train.py\n"])


def config_of(trainer: Any) -> dict[str, Any]:
    """transformers' own text of a config has no infinities, which JSON cannot hold."""
    config: dict[str, Any] = json.loads(base_model_of(trainer).config.to_json_string(use_diff=False))
    return config


def write_job(trainer: Any, folder: Path) -> list[Path]:
    """Returns the files to give to `check`."""
    model = base_model_of(trainer)
    config = config_of(trainer) | {"architectures": [type(model).__name__]}
    if isinstance(getattr(model.config, "quantization_config", None), transformers.BitsAndBytesConfig):
        del config["quantization_config"]
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(config))
    (folder / "train.py").write_text(_script(trainer), encoding="utf-8")
    (folder / "launch.sh").write_text(_launch_script(trainer), encoding="utf-8")
    (folder / "requirements.txt").write_text("".join(f"{name}=={number}\n" for name, number in versions().items()))
    if trainer.is_deepspeed_enabled:
        # accelerate silences DeepSpeed with an infinite `steps_per_print`, which JSON cannot hold.
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config | {"steps_per_print": 1}
        (folder / "ds_config.json").write_text(json.dumps(config))
    if takes_fsdp_from_accelerate(trainer):
        (folder / "accelerate.yaml").write_text(accelerate_config(trainer.accelerator.state.fsdp_plugin))
    return [folder / "launch.sh", folder / "requirements.txt"]
