import json
import shutil
import struct

import pytest

from reference.runs import ROOT, answer, run

LLAMA = json.loads((ROOT / "models" / "presets" / "llama-7b.json").read_text())


def assert_one_line(done, message):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"hidden_size": 0}, "hidden_size"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers"),
        ({"vocab_size": 2**63}, "vocab_size"),
        ({"intermediate_size": 1e300}, "intermediate_size"),
        ({"num_attention_heads": 33, "num_key_value_heads": 33, "head_dim": None}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
    ],
)
def test_a_size_that_cannot_be_is_named(change, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    assert_one_line(run("fit", "--model", tmp_path, "--gpu", "t4", "--seq-len", 16), key)


def test_a_file_that_is_too_large_too_deep_or_endless_is_refused(tmp_path):
    with (tmp_path / "large").open("w") as file:
        file.truncate(257 << 20)
    (tmp_path / "deep").write_text('{"a":' * 100_000)
    assert_one_line(run("fit", "--plan", tmp_path / "large"), "over 256 MiB")
    assert_one_line(run("fit", "--plan", tmp_path / "deep"), "more than 100 levels")
    (tmp_path / "endless").write_text("{model: gpt2}\n, gpu: t4\n")
    assert_one_line(run("report", tmp_path / "endless"), "endless:2: not valid YAML")
    for command in ("check", "report"):
        for name in ("large", "deep"):
            assert_one_line(run(command, tmp_path / name, "--gpu", "t4"), name)


@pytest.mark.parametrize(
    "strategy",
    [
        "--stack native --attention eager --loss plain --precision fp32",
        "--stack native --sharding zero3 --offload optimizer,params,activations --checkpointing full",
        "--stack hf --attention eager --precision fp32",
        "--stack hf --sharding zero3 --offload optimizer,params",
        "--stack torch --sharding fsdp-full --tuning lora --lora-rank 65536 --lora-targets all-linear",
    ],
)
@pytest.mark.parametrize(("seq_len", "micro_batch"), [(1 << 20, 16), (256, 1)])
def test_no_size_overflows_at_the_limits(strategy, seq_len, micro_batch, tmp_path):
    """scripts/sanitize runs this too, where any overflow would abort."""
    widest = {"hidden_size": 1 << 18, "intermediate_size": 1 << 18, "vocab_size": 1 << 22, "head_dim": 1024}
    widest |= {
        "num_attention_heads": 1024,
        "num_key_value_heads": 1024,
        "num_hidden_layers": 1024 if seq_len > 256 else 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | widest))
    job = ["--model", tmp_path, "--gpu", "h200", "--gpus", 1 << 16, "--nodes", 512, "--seq-len", seq_len]
    done = run("fit", *job, "--micro-batch", micro_batch, *strategy.split(), "--json")
    if (
        seq_len > 256 and done.returncode == 2
    ):  # The smaller job is within the limit, so its figures are always checked.
        assert_one_line(done, "more memory than can be counted")
        return
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    assert result["gpu"]["peak_allocated_bytes"] == sum(result["gpu"]["by_kind"].values()) > 1 << 30
    assert min(*result["gpu"]["by_kind"].values(), *result["host"]["by_kind"].values()) > 0


def change_header(file, change):
    content = file.read_bytes()
    (size,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + size])
    change([entry for name, entry in header.items() if name != "__metadata__"])
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + content[8 + size :])


def start_at_zero(entries):
    for entry in entries:
        entry["data_offsets"] = [0, entry["data_offsets"][1] - entry["data_offsets"][0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (start_at_zero, "overlaps another tensor"),
        (lambda entries: entries[0].update(shape=[1 << 40, 1 << 40]), "does not match the bytes"),
        (lambda entries: entries[0].update(shape=[-1]), "list of sizes"),
        (lambda entries: entries[0]["data_offsets"].reverse(), "a start and an end"),
    ],
)
def test_an_inconsistent_safetensors_header_is_named(change, message, small, tmp_path):
    file = min(shutil.copytree(small.model, tmp_path / "model").glob("*.safetensors"))
    change_header(file, change)
    done = run("export", tmp_path / "model")
    assert_one_line(done, message)
    assert str(file) in done.stderr


@pytest.mark.parametrize("name", ["../model.safetensors", "/tmp/model.safetensors", "..\0.safetensors"])
def test_an_index_cannot_lead_outside_its_folder(name, small, tmp_path):
    index = shutil.copytree(small.model, tmp_path / "model") / "model.safetensors.index.json"
    assert answer("export", index.parent)["kind"] == "model"
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
    assert_one_line(run("export", index.parent), "in the same folder")
