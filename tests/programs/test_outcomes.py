"""Status 0 means a model that is fit for use, and that works as it is."""

import json
import math
import shutil
import subprocess

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from data_inputs import BYTES, chat
from reference import pytorch
from reference.runs import ROOT, answer, read_metrics, run, write_lines
from reference.tiny_models import FAMILIES

TINY = ["train", "--model", BYTES, "--from-scratch", "--data", ROOT / "examples" / "alpaca.json", "--global-batch", 4]


def failure_of(output, *words):
    done = run(*words, "--output", output)
    assert (done.returncode, done.stdout) == (3, ""), done.stderr
    assert not [*output.glob("*.safetensors"), *output.glob("*config.json")]
    assert all(tensor.isfinite().all() for file in output.rglob("*.safetensors") for tensor in load_file(file).values())
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("steps", [1, 8])
def test_a_run_that_ends_in_nan_fails(steps, tmp_path):
    flags = "--precision pure-fp16 --optimizer lomo --max-grad-norm 0 --loss-scale 4096 --lr 1000 --save-every 1"
    assert "lower --lr" in failure_of(tmp_path, *TINY, *flags.split(), "--steps", steps)


def test_a_weight_that_is_not_finite_is_never_saved_though_no_sample_touches_it(tmp_path):
    base = pytorch.save_random_model(FAMILIES["mistral"], tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][100] = math.nan
    save_file(weights, base / "model.safetensors")
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": [1, 2, 3]}])
    assert "no longer finite" in failure_of(tmp_path / "out", "train", "--model", base, "--data", data)


def test_skipped_updates_are_counted_and_skipping_all_is_a_failure(tmp_path):
    fp16 = [*TINY, "--precision", "mixed-fp16", "--steps", 3]
    assert "all 3 were skipped" in failure_of(tmp_path, *fp16, "--loss-scale", 1e9)
    some = [*fp16, "--loss-scale", 2**21, "--steps", 8, "--output", tmp_path / "some"]
    text = run(*some).stdout
    skipped = sum(line["skipped"] for line in read_metrics(tmp_path / "some"))
    assert 0 < skipped < 8
    assert f"skipped {skipped} of those updates" in text
    assert answer(*some, "--output", tmp_path / "again")["skipped_updates"] == skipped


def test_a_run_that_diverges_fails_and_keeps_its_weights(tmp_path):
    words = [*TINY, "--lr", 1, "--steps", 6]
    line = failure_of(tmp_path / "run", *words)
    assert "the run diverged" in line
    assert line.endswith(str(tmp_path / "run" / "checkpoints" / "step-0000000006"))
    assert failure_of(tmp_path / "run", *words, "--resume") == line
    exported = run("export", tmp_path / "run", "--output", tmp_path / "out").stdout
    assert ("had diverged" in exported, "ready" in exported) == (True, False)


def test_a_run_that_learnt_and_then_blew_up_fails_though_it_ends_below_its_start(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": [5, 6, 7, 8] * 3}] * 32)
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["mistral"]))
    job = [
        "train",
        "--model",
        tmp_path,
        "--from-scratch",
        "--data",
        data,
        "--global-batch",
        32,
        "--lr-schedule",
        "constant",
    ]
    answer(*job, "--steps", 30, "--save-every", 30, "--lr", 0.02, "--output", tmp_path / "out")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "out" / name).unlink()
    # Decay alone takes the weights towards zero, and so the loss back up towards that of a uniform guess.
    line = failure_of(tmp_path / "out", *job, "--resume", "--steps", 40, "--lr", 2e-4, "--weight-decay", 1000)
    first_loss, last_loss = read_metrics(tmp_path / "out")[0]["loss"], float(line.split(" to ")[1].split(",")[0])
    assert "the run diverged" in line
    assert last_loss < first_loss + 0.1


def test_noise_between_easy_and_hard_samples_is_no_failure(tmp_path):
    easy, hard = {"input_ids": [7] * 20}, {"input_ids": list(range(30, 50))}
    data = write_lines(tmp_path / "data.jsonl", [easy] * 20 + [hard])
    flags = ["--data", data, "--global-batch", 1, "--no-shuffle", "--epochs", 1, "--lr", 1e-3]
    answer(*TINY, *flags, "--output", tmp_path / "out")
    losses = [line["loss"] for line in read_metrics(tmp_path / "out")]
    assert losses[-1] > losses[-2] + 2


def test_the_held_out_loss_is_taken_first_and_the_best_checkpoint_is_kept(small, tmp_path):
    # Other random samples get easier while the model flattens its guesses, and harder once it learns its own by heart.
    held_out = pytorch.random_samples(16, 24, 101, seed=1)
    job = [
        "train",
        "--model",
        small.model,
        "--data",
        small.data,
        "--eval-data",
        write_lines(tmp_path / "eval.jsonl", held_out),
    ]
    job += ["--lr", 0.01, "--steps", 40, "--eval-every", 2, "--save-every", 10, "--keep-checkpoints", 1]
    result = answer(*job, "--output", tmp_path / "run")["evaluation"]
    metrics = read_metrics(tmp_path / "run")
    best = min((line for line in metrics if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert (result["best_step"], result["first_loss"]) == (best["step"], metrics[0]["eval_loss_before"])
    assert [int(folder.name[5:]) for folder in sorted(tmp_path.glob("run/checkpoints/*"))] == [best["step"], 40]
    answer("export", result["best_checkpoint"], "--output", tmp_path / "best")
    for folder, loss in ((small.model, result["first_loss"]), (tmp_path / "best", best["eval_loss"])):
        assert pytorch.mean_loss(pytorch.load_model(folder), held_out).item() == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_that_differs_from_the_embedding_is_untied_as_in_transformers(differs, small, tmp_path):
    base = pytorch.save_random_model(FAMILIES["llama-3.2"], tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][60] += differs
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    recipe = pytorch.Recipe()
    actual = pytorch.train_with_headroom(base, small.data, tmp_path / "out", recipe.flags())
    assert ("lm_head.weight" in actual.weights) == differs
    assert max(pytorch.worst_errors(actual, pytorch.train_with_pytorch(base, small.samples, recipe)).values()) < 1e-4


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """An adapter in ChatML, on a base that stops only at another token and that notes where it was loaded from."""
    folder = tmp_path_factory.mktemp("private")
    tokenizer = transformers.AutoTokenizer.from_pretrained(BYTES)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    config = FAMILIES["llama-1"] | {"vocab_size": len(tokenizer), "hidden_size": 64, "eos_token_id": 256}
    base = pytorch.save_random_model(config | {"_name_or_path": str(folder)}, folder / "base")
    tokenizer.save_pretrained(base)
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(folder)}))
    data = write_lines(folder / "chats.jsonl", [{"messages": chat("Sky?", "Blue")}])
    job = [
        "--model",
        base,
        "--data",
        data,
        "--chat-template",
        "chatml",
        "--tuning",
        "lora",
        "--merge",
        "--save-every",
        50,
    ]
    answer("train", *job, "--steps", 80, "--lr", 0.01, "--output", folder / "run")
    return folder


def test_an_adapter_stops_in_peft_and_its_merge_in_transformers(adapted):
    adapter = adapted / "run" / "adapter"
    in_peft = peft.PeftModel.from_pretrained(pytorch.load_model(adapted / "base"), adapter)
    for model, folder, ending in (
        (in_peft, adapter, "<|end|>"),
        (pytorch.load_model(adapted / "run"), adapted / "run", ""),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(chat("Sky?"), add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            new_ids = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
        assert (tokenizer.decode(new_ids), tokenizer.eos_token) == ("Blue<|im_end|>" + ending, "<|im_end|>")


def test_nothing_that_would_be_uploaded_holds_a_path_of_this_machine(adapted, tmp_path):
    copy = shutil.copytree(adapted / "run", tmp_path / "run")
    answer("export", adapted / "run" / "checkpoints", "--output", copy / "exported")
    subprocess.run(["git", "init", "--quiet"], cwd=copy, check=True)
    names = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=copy, text=True).split()
    assert {"config.json", "adapter/adapter_config.json", "exported/tokenizer_config.json"} < set(names)
    assert [name for name in names if adapted.name.encode() in (copy / name).read_bytes()] == []
