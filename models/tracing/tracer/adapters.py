"""Asks peft what it adapts in a model by default, and what it cannot adapt."""

import importlib.util
from typing import Any

import torch

from .building import Built, linear_widths
from .steps import Json

# Before transformers 5, these were the names of routers and of the experts' matrices. Each set is one matrix now.
_FORMER_MODULES = (["gate"], ["gate_proj", "up_proj"], ["down_proj"], ["w1", "w3"], ["w2"])


def former_modules(model: Any) -> dict[str, list[str]]:
    """Asks peft which bare parameters it adapts where a job names such a module."""
    if importlib.util.find_spec("peft") is None or not any(each.dim() == 3 for each in model.parameters()):
        return {}
    if importlib.util.find_spec("peft.utils.transformers_weight_conversion") is None:
        return {}
    import peft
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    found: dict[str, list[str]] = {}
    for names in _FORMER_MODULES:
        lora = peft.LoraConfig(target_modules=names)
        convert_peft_config_for_transformers(lora, model, None)
        found |= dict.fromkeys(lora.target_parameters or (), names)
    return found


def _peft_refuses(config: Any, name: str) -> bool:
    """peft refuses some modules of some families by name, such as the out_proj that Mamba's kernel reads directly."""
    import peft

    stand_in = torch.nn.Module()
    stand_in.config = config
    stand_in.add_module(name, torch.nn.Linear(1, 1))
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name]), stand_in)
    except ValueError as error:
        return "incompatible" in str(error)
    return False


def lora_facts(built: Built) -> Json:
    """Without default targets a job takes all-linear, so the adaptable names are listed where that would fail."""
    linears = [
        (path.rpartition(".")[2], module)
        for path, module in built.model.named_modules()
        if linear_widths(module) and module is not built.head
    ]
    names = {name for name, _ in linears}
    refused = {name for name, module in linears if type(module) in built.unadaptable_types}
    targets = None
    if importlib.util.find_spec("peft") is not None:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

        targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(built.model.config.model_type)
        refused |= {name for name in names if _peft_refuses(built.model.config, name)}
    if not isinstance(targets, list):
        targets = sorted(names - refused) if refused else []
    return {"lora_targets": targets, "unadaptable_modules": sorted(refused)}
