"""Turns a job's sharding into Trainer's DeepSpeed and FSDP arguments, and lets both run on CPU ranks."""

import os
from pathlib import Path
from typing import Any

import accelerate
import torch

from reference.runs import Json
from reference.trainer_flags import DEEPSPEED_KEYS, Job


def sharding_arguments(job: Job) -> Json:
    if job.uses_deepspeed:
        return {"deepspeed": _deepspeed_config(job)}
    if job.uses_fsdp:
        return {"fsdp": True, "fsdp_config": _fsdp_config(job)}
    return {}


def _deepspeed_config(job: Job) -> Json:
    zero: Json = {"stage": int(job.sharding[-1])}
    zero |= {key: value for key, value in job.settings.items() if key in DEEPSPEED_KEYS}
    pinning = {key: value for key, value in job.settings.items() if key == "pin_memory"}
    for offloaded, key in (("optimizer", "offload_optimizer"), ("params", "offload_param")):
        if offloaded in job.offloaded:
            zero[key] = {"device": "cpu", **pinning}
    from_trainer = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    precision = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"zero_optimization": zero, **precision, **dict.fromkeys(from_trainer, "auto")}


def _fsdp_config(job: Job) -> Json:
    reshards = job.sharding == "fsdp-full"
    config: Json = {
        "version": job.settings.get("fsdp_version", 2),
        "auto_wrap_policy": "NO_WRAP" if job.settings.get("fsdp_wrap") == "none" else "TRANSFORMER_BASED_WRAP",
        "cpu_offload": bool(job.offloaded),
        "cpu_ram_efficient_loading": job.settings.get("cpu_ram_efficient_loading", False),
    }
    if config["version"] == 2:
        return config | {"reshard_after_forward": reshards}
    return config | {
        "reshard_after_forward": "full_shard" if reshards else "shard_grad_op",
        "backward_prefetch": "BACKWARD_PRE" if job.settings.get("fsdp_prefetch") == "backward" else "NO_PREFETCH",
        "sync_module_states": job.device != "cpu",  # accelerate refuses it on a CPU.
    }


def join_ranks(job: Job, rank: int, rendezvous: Path) -> None:
    """Meets through a file, because PyTorch's TCP store listens on every interface."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if job.uses_fsdp:
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # As `accelerate launch` does; from_pretrained reads it.
        # With FSDP1, accelerate prefers this variable's default to what Trainer passes it.
        if job.sharding == "fsdp-grad-op" and job.settings.get("fsdp_version") == 1:
            os.environ["FSDP_SHARDING_STRATEGY"] = "SHARD_GRAD_OP"
    if job.device == "cpu":
        # accelerate would take cpu:0, and moving a tensor there from cpu copies it.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        # A Gloo thread wakes this one before it drops a collective's tensors. If it were preempted then, they would
        # live on for a random while. Under this policy a thread that wakes does not preempt.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    else:
        torch.cuda.set_device(rank)
    backend = "gloo" if job.device == "cpu" else "cuda:nccl,cpu:gloo"
    torch.distributed.init_process_group(backend, init_method=rendezvous.as_uri(), rank=rank, world_size=job.gpus)
    if job.uses_fsdp and job.offloaded and job.device == "cpu":
        # Pinning needs a GPU driver. It copies the tensor, so a plain copy stands in, without the pinned rounding.
        torch.Tensor.pin_memory = torch.Tensor.clone
        torch.cpu.Stream.synchronize = lambda _stream: None  # FSDP1 calls it, and a CPU has nothing to wait for.
    if job.uses_deepspeed and job.device == "cpu":
        import deepspeed

        # Otherwise it compiles a shared-memory all-reduce, whose buffers no GPU job has.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def enable_fsdp_on_cpu(trainer: Any) -> None:
    """On CPU ranks accelerate silently drops FSDP and takes DDP. This sets the state that it would have on GPUs."""
    plugin = accelerate.FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args or {})
    state = trainer.accelerator.state
    if state.mixed_precision != "no":
        plugin.set_mixed_precision(state.mixed_precision)
    state.fsdp_plugin = plugin
    state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    trainer.is_fsdp_enabled = True
