"""One of two ranks. It builds a sharded Trainer for each job in turn, and writes what the guard says of each.

The first job is also trained.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import accelerate
import headroom
import torch
import transformers

from reference.trainer_flags import parse_job
from reference.trainer_sharding import enable_fsdp_on_cpu, join_ranks, sharding_arguments


def trainer_for(job, folder, launch_variables):
    def arguments():
        sharding = {} if launch_variables else sharding_arguments(job)
        return transformers.TrainingArguments(
            str(folder / "out"),
            use_cpu=True,
            bf16=True,
            per_device_train_batch_size=2,
            report_to="none",
            max_steps=1,
            save_strategy="no",
            **sharding,
        )

    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)

    order = {"args": arguments, "model": model}
    names = order if job.settings.get("zero_init", True) else reversed(order)
    trainer = transformers.Trainer(
        **{name: order[name]() for name in names},
        train_dataset=[dict.fromkeys(("input_ids", "labels"), [5] * job.seq_len)] * 4,
    )
    if job.uses_fsdp:
        enable_fsdp_on_cpu(trainer)
    return trainer


def main():
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    cases = json.loads((folder / "cases.json").read_text())
    jobs = [parse_job(["--model", folder / "model", *flags.split()]) for flags, _ in cases]
    join_ranks(jobs[0], rank, folder / "rendezvous")
    answers = []
    for job, (_, launch_variables) in zip(jobs, cases, strict=True):
        with mock.patch.dict(os.environ, launch_variables):
            trainer = trainer_for(job, folder, launch_variables)
            answer = headroom.guard(trainer, gpu="a100-80gb")
            if job is jobs[0]:
                trainer.train()
        strategy = answer.strategy
        answers.append([answer.verdict, answer.cluster.gpus, strategy.sharding, strategy.offload, strategy.set])
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    (folder / f"rank-{rank}.json").write_text(json.dumps(answers))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
