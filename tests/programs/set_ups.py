"""The jobs, commands and configs that the tests of `headroom check` start from."""

from reference.runs import ROOT

EXAMPLES = ROOT / "examples"
JOB = ["--model", "llama-7b", "--gpu", "a100-80gb", "--gpus", "8"]
OPTIONS = "--max_seq_length 512 --per_device_train_batch_size 2 --bf16 True --output_dir out"
SMALL = "python t.py --model_name_or_path Qwen/Qwen2.5-0.5B --max_seq_length 1024 --output_dir o"
CARD = ["--gpu", "rtx-4090", "--gpus", 1]


ZERO3 = {
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "stage3_max_live_parameters": 0},
    "bf16": {"enabled": "auto"},
}
