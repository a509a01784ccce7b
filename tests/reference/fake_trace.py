"""Trains one of transformers' models for two updates on fake tensors, and counts the bytes that are live.

Nothing is computed, so a model of any size takes seconds. Attention is the CPU's fused kernel, and no extra kernel
package is used. Towers are built, and never run.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reference.runs import Json


@dataclass
class TracedJob:
    samples: int = 2
    seq_len: int = 128
    lora_targets: str = ""
    checkpoints: bool = False
    attention: str = "sdpa"
    experts: str = ""
    autocasts: bool = False
    has_fp32_weights: bool = False

    def flags(self) -> list[str]:
        """Returns the same job for `headroom fit`."""
        text = f"--stack hf --device cpu --gpu-memory 8000GiB --host-ram 16000GiB --gpus 1 --seq-len {self.seq_len}"
        precision = ("amp-bf16" if self.autocasts else "fp32") if self.has_fp32_weights else "pure-bf16"
        text += f" --micro-batch {self.samples} --precision {precision} --attention {self.attention} --no-save"
        text += (
            f" --checkpointing {'full' if self.checkpoints else 'none'} --set autocast={str(self.autocasts).lower()}"
        )
        text += f" --set optimizer_impl=fused --set padded=false --set transformers={transformers.__version__}"
        text += f" --set torch={torch.__version__.partition('+')[0]}"
        text += f" --tuning lora --lora-rank 16 --lora-targets {self.lora_targets}" if self.lora_targets else ""
        text += f" --set experts={self.experts}" if self.experts else ""
        return text.split()


@dataclass
class Trace:
    parameters: int
    trainable_parameters: int
    peak_bytes: int
    saved_bytes: int


class _LiveBytes(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()

    def add(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.live += storage.nbytes()
            weakref.finalize(storage, self._drop, id(storage), storage.nbytes())
            self.peak = max(self.peak, self.live)

    def _drop(self, key: int, size_bytes: int) -> None:
        self._known.discard(key)
        self.live -= size_bytes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A fake tensor has no value to test. Nothing is then padded, dropped by LayerDrop or infinite.
        if function is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return False
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.add(leaf)
        return result


@contextmanager
def _as_with_real_values() -> Iterator[None]:
    """transformers builds a mask whenever it is traced, since it cannot then see that nothing is padded or packed."""
    with (
        mock.patch("transformers.masking_utils.is_tracing", return_value=False),
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
    ):
        yield


def build(config: Json, job: TracedJob) -> Any:
    settings = transformers.AutoConfig.for_model(**config)
    is_causal = any(name.endswith("ForCausalLM") for name in config.get("architectures") or [])
    has_towers = ("text_config" in config or "vision_config" in config) and not is_causal
    kind = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    attention = {"text_config": job.attention} if has_towers else job.attention
    options = {"experts_implementation": job.experts} if job.experts else {}
    with torch.device("meta"):
        dtype = torch.float32 if job.has_fp32_weights else torch.bfloat16
        return kind.from_config(settings, dtype=dtype, attn_implementation=attention, **options)


def _with_adapters(model: Any, targets: str) -> Any:
    modules = targets if targets == "all-linear" else targets.split(",")
    with torch.device("meta"):
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=modules))


def _make_fake(model: Any) -> None:
    made: dict[int, Any] = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, old in tensors.items():
                if old is not None and id(old) not in made:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    is_parameter = tensors is module._parameters
                    made[id(old)] = old, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                if old is not None:
                    tensors[name] = made[id(old)][1]


def trace(config: Json, job: TracedJob) -> Trace:
    model = build(config, job)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if job.checkpoints:
        model.activation_checkpointing_enable()
    if job.lora_targets:
        model = _with_adapters(model, job.lora_targets)
    model.train()
    with FakeTensorMode(), _LiveBytes() as meter, _as_with_real_values():
        _make_fake(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        ids = torch.zeros(job.samples, job.seq_len, dtype=torch.long)
        for _ in range(2):
            before_bytes = meter.live
            with torch.autocast("cpu", torch.bfloat16, enabled=job.autocasts):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            saved_bytes = meter.live - before_bytes
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            del loss
    return Trace(parameters, sum(parameter.numel() for parameter in trained), meter.peak, saved_bytes)
