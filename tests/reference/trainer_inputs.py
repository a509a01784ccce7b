"""Random weights and random tokens for a Trainer job."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from reference.trainer_flags import Job, add_job_flags, job_from

Sample = list[int]


def save_random_checkpoint(job: Job, folder: Path) -> Path:
    """Saves the model in its config's dtype, which decides whether loading has to convert it."""
    config = transformers.AutoConfig.for_model(**json.loads(job.config_path.read_text()))
    torch.manual_seed(0)
    with torch.device(job.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype or torch.float32)
    model.save_pretrained(folder)
    return folder


def random_samples(count: int, seq_len: int, vocab_size: int) -> list[Sample]:
    samples: list[Sample] = np.random.default_rng(0).integers(vocab_size, size=(count, seq_len)).tolist()
    return samples


class HostBatch(dict[str, Any]):
    """A batch in NumPy's memory, which is not metered. Moving it copies it, on a CPU as on a GPU."""

    def to(self, device: torch.device, non_blocking: bool = False) -> dict[str, torch.Tensor]:
        return {name: tensor.to(device, non_blocking=non_blocking, copy=True) for name, tensor in self.items()}


def collate(samples: list[Sample], padded: bool) -> HostBatch:
    input_ids = np.array(samples, dtype=np.int64)
    attention_mask, labels = np.ones_like(input_ids), input_ids.copy()
    if padded:
        attention_mask[-1, -1], labels[-1, -1] = 0, -100
    arrays = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    return HostBatch({name: torch.from_numpy(array) for name, array in arrays.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Saves a job's model with random weights.")
    add_job_flags(parser)
    parser.add_argument("--checkpoint", type=Path, required=True)
    arguments = parser.parse_args()
    save_random_checkpoint(job_from(arguments), arguments.checkpoint)
