"""Asks `check` about a live trainer."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from headroom._live.files import node_count, write_job
from headroom._live.lengths import longest_sequence
from headroom._live.surprises import surprises_in
from headroom._program import Flag, items_of
from headroom.commands import check
from headroom.results import Check


def _live_flags(trainer: Any, given: dict[str, Flag]) -> dict[str, Flag]:
    arguments = trainer.args
    flags: dict[str, Flag] = {"gpus": arguments.world_size * max(arguments.n_gpu, 1), "nodes": node_count(trainer)}
    if "seq_len" not in given:
        flags["seq_len"] = longest_sequence(trainer)
    if "gpu" not in given and arguments.device.type == "cpu":
        flags["device"] = "cpu"
    settings = items_of(given.get("set"))
    if isinstance(trainer.data_collator, getattr(transformers, "DataCollatorWithFlattening", ())):
        settings.insert(0, "packed=flat")
    if trainer.compute_metrics and hasattr(trainer.eval_dataset, "__len__"):
        held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        settings.insert(0, f"eval_samples={max(map(len, held_out))}")
    return flags | given | {"set": settings}


def _check_on_this_card(files: list[Path], flags: dict[str, Flag], device: Any) -> Check:
    """The job's own model is already on the card, so only what other programs hold is taken off its capacity."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    answer = check(*files, **flags, gpu_memory=f"{total_bytes}B")
    if not answer.gpu:
        return answer
    context_bytes = answer.gpu.peak_used_bytes - answer.gpu.peak_reserved_bytes
    others_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device) - context_bytes
    return check(*files, **flags, gpu_memory=f"{total_bytes - others_bytes}B") if others_bytes > 0 else answer


def _without_places(items: list[Any]) -> list[Any]:
    return [dataclasses.replace(item, file=None, line=None) for item in items]


def judge(trainer: Any, given: dict[str, Flag]) -> Check:
    with tempfile.TemporaryDirectory() as folder:
        files = write_job(trainer, Path(folder))
        flags = _live_flags(trainer, given) | {"model": Path(folder, "model")}
        names = set(items_of(flags.pop("without", None)))
        is_this_card = trainer.args.device.type == "cuda" and not given.keys() & {"gpu", "gpu_memory"}

        def ask() -> Check:
            return _check_on_this_card(files, flags, trainer.args.device) if is_this_card else check(*files, **flags)

        answer = ask()
        # `check` refuses a name that it has not listed, and it lists none of the surprises.
        if vouched := [item.name for item in answer.not_modelled if item.name in names]:
            flags["without"] = vouched
            answer = ask()
    surprises = [item for item in surprises_in(trainer, answer) if item.name not in names]
    # A job that runs out of memory still does so where its surprises can only add to the need.
    still_fails = answer.verdict.endswith("-oom") and not any(item.may_save_memory for item in surprises)
    return dataclasses.replace(
        answer,
        verdict="unknown" if surprises and answer.verdict != "invalid" and not still_fails else answer.verdict,
        not_modelled=_without_places(answer.not_modelled) + surprises,
        findings=_without_places(answer.findings),
        sources=_without_places(answer.sources),
    )
