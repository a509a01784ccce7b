"""Finds what a live trainer holds that its settings do not tell of."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from headroom._live.files import base_model_of, known_class_of
from headroom.results import Check, Unmodelled

MODELLED_PACKAGES = {"torch", "transformers", "peft", "bitsandbytes", "trl", "accelerate", "deepspeed", "functools"}


def _foreign_packages(model: Any) -> set[str]:
    owners = [owner for module in model.modules() for owner in (type(module), module.forward)]
    return {(getattr(owner, "__module__", None) or "torch").partition(".")[0] for owner in owners} - MODELLED_PACKAGES


def _elements(parameter: Any) -> int:
    # ZeRO-3 leaves each parameter empty, and keeps its size beside it.
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def _bytes_of(model: Any) -> int:
    return sum(_elements(parameter) * parameter.element_size() for parameter in model.parameters())


def _other_models(trainer: Any, answer: Check) -> Iterator[str]:
    """Yields the attributes that hold a model which the figures lack, such as a reward model."""
    strategy = answer.strategy
    # The figures have a reference only as a copy of a model that is tuned in full.
    has_copy = strategy and strategy.tuning == "full" and "reference=false" not in (strategy.set or [])
    own = {id(parameter) for parameter in trainer.model.parameters()}
    for name, value in vars(trainer).items():
        models = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, torch.nn.Module)]
        if name == "ref_model" and has_copy and sum(map(_bytes_of, models)) <= _bytes_of(trainer.model):
            continue
        if any(id(parameter) not in own for model in models for parameter in model.parameters()):
            yield name


def _messages(trainer: Any, answer: Check) -> Iterator[tuple[str, str]]:
    known = known_class_of(trainer)
    if type(trainer) is not known:
        yield "subclass", f"The trainer is a subclass of {known.__name__}, and may train in a way of its own."
    if trainer.optimizer is not None or getattr(trainer, "optimizer_cls_and_kwargs", None):
        yield "optimizer", "The trainer was given an optimizer, and the figures are for the one that `optim` names."
    if trainer.compute_loss_func is not None and known.__module__.startswith("transformers."):
        yield "compute_loss_func", "The trainer was given a loss of its own."
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if parallelism is not None or getattr(trainer, "is_distributed_loading_by_transformers", False):
        yield "parallelism", "The model is laid out on a mesh of devices, and the figures are without that."
    if trainer.accelerator.mixed_precision == "fp8":
        yield "fp8", "accelerate's config turns FP8 on, and the figures are without it."
    if trainer.is_model_parallel:
        yield "device_map", "The model is spread over several devices, and the figures are for one."
    if "unsloth" in sys.modules:
        yield "unsloth", "Unsloth has patched the libraries. `headroom check` reads a script that uses it."
    if len(set(getattr(trainer.model, "peft_config", {})) - {"ref"}) > 1:
        yield "adapters", "The model has several adapters, and the figures are for the first."
    for package in sorted(_foreign_packages(base_model_of(trainer))):
        yield package, f"Part of the model runs code from {package}."
    trainable = sum(_elements(each) for each in trainer.model.parameters() if each.requires_grad)
    if answer.model and answer.model.trainable_parameters != trainable:
        modelled = answer.model.trainable_parameters
        yield "trainable", f"The model trains {trainable:,} parameters, and the figures are for {modelled:,}."


def surprises_in(trainer: Any, answer: Check) -> list[Unmodelled]:
    found = [Unmodelled(name=name, message=text, may_save_memory=True) for name, text in _messages(trainer, answer)]
    for name in _other_models(trainer, answer):
        message = f"The trainer holds another model in `{name}`, and the figures are without it."
        found.append(Unmodelled(name=name, message=message, may_save_memory=False))
    return found
