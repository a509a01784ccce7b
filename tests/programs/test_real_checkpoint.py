import json

import pytest
import torch
import transformers

from reference import pytorch
from reference.runs import ROOT, answer, download, read_metrics, write_lines
from reference.support_chats import support_chats
from tokenizing import TEXTS, encode


def download_a_real_model():
    for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]:
        if folder := download(name):
            return name, folder
    pytest.skip("no real checkpoint is in reach")


@pytest.mark.hub
def test_the_real_checkpoints_token_ids_and_loss_match_transformers(tmp_path):
    name, folder = download_a_real_model()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    end = json.loads((ROOT / folder / "config.json").read_text())["eos_token_id"]
    records = json.loads((ROOT / "examples" / "alpaca.json").read_text())
    texts = [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n", *(" ".join(record.values()) for record in records)]
    samples = encode(folder, write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in texts)))
    assert [sample["ids"] for sample in samples] == [[*tokenizer.encode(text), end] for text in texts]

    # Evaluation has no dropout, and a rate of zero keeps the weights.
    data = write_lines(tmp_path / "data.jsonl", records[:4])
    flags = f"--model {name} --device cpu --gpus 2 --sharding zero3 --global-batch 2 --steps 1 --lr 0".split()
    answer(
        "train",
        *flags,
        "--data",
        write_lines(tmp_path / "train.jsonl", records[4:6]),
        "--eval-data",
        data,
        "--output",
        tmp_path / "out",
    )
    labelled = [
        {"input_ids": sample["ids"], "labels": [-100, *sample["targets"][:-1]]} for sample in encode(folder, data)
    ]
    with torch.no_grad():
        for model in (folder, tmp_path / "out"):
            loss = pytorch.mean_loss(pytorch.load_model(model), labelled).item()
            assert read_metrics(tmp_path / "out")[0]["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == end


@pytest.mark.hub
def test_lora_with_every_default_learns_from_forty_chats(tmp_path):
    name, _ = download_a_real_model()
    data = ["--data", write_lines(tmp_path / "train.jsonl", support_chats(40, seed=0))]
    data += ["--eval-data", write_lines(tmp_path / "eval.jsonl", support_chats(6, seed=1))]
    losses = answer("train", "--model", name, *data, "--tuning", "lora", "--epochs", 1, "--no-save")["evaluation"]
    assert losses["last_loss"] < 0.7 * losses["first_loss"]
