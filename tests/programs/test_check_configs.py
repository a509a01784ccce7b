"""`headroom check`: the forms that configs come in, and the ways that people save them."""

import base64
import json
import shutil

import pytest

from checking import check, outcome, places, write
from set_ups import EXAMPLES, JOB, OPTIONS, ZERO3


@pytest.mark.parametrize(
    "config",
    [
        '{"zero_optimization":{"stage":3,"cpu_offload":"true","max_live_parameters":0.0},'
        '"bfloat16":{"enabled":"true"}}',
        "{\n"
        '\t"zero_optimization" : {"stage": 3, "offload_optimizer": {"device": "cpu"}, '
        '"stage3_max_live_parameters": 0e0,\n"offload_param": {"device": "none"}}}',
        "{ // mine\n"
        '"zero_optimization": {"stage": 2, "stage": 3, /* x */ "offload_optimizer": {"device": "cpu",}, '
        '"stage3_max_live_parameters": 0,},}',
    ],
)
def test_every_way_of_writing_a_deepspeed_config_gives_the_plain_ones_answer(tmp_path, config):
    write(tmp_path, {"plain.json": ZERO3, "other.json": config})
    encoded = base64.urlsafe_b64encode(json.dumps(ZERO3).encode()).decode()
    plain, other, inline = (
        check(tmp_path, f"deepspeed t.py {OPTIONS} --deepspeed {name}", *JOB)
        for name in ("plain.json", "other.json", encoded)
    )
    assert outcome(plain)[0] == outcome(other)[0] == outcome(inline)[0]
    assert ("not-strict-json" in places(other)) == ("duplicate-key" in places(other)) == ("//" in config)


@pytest.mark.parametrize("name", ["ds_größe.json", "配置.json", "🙂.json"])
def test_a_configs_name_may_have_any_letters(tmp_path, name):
    write(tmp_path, {"plain.json": ZERO3, name: ZERO3})
    plain, other = (
        check(tmp_path, f"deepspeed t.py {OPTIONS} --deepspeed {each}", *JOB) for each in ("plain.json", name)
    )
    assert outcome(plain)[0] == outcome(other)[0]


@pytest.mark.parametrize(
    ("config", "sharding", "settings"),
    [
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: 2,\n"
            "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP}",
            "fsdp-grad-op",
            {"fsdp_version=1", "fsdp_wrap=layer"},
        ),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 1\n  fsdp_sharding_strategy: HYBRID_SHARD",
            "fsdp-hybrid",
            {"fsdp_wrap=none"},
        ),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n  fsdp_sharding_strategy: 1\n"
            "  fsdp_reshard_after_forward: false",
            "fsdp-grad-op",
            {"fsdp_version=2"},
        ),
        (
            "distributed_type: MULTI_GPU\ndeepspeed_config: {}\nfsdp_config: {}\nmixed_precision: no\n"
            "gpu_ids: null\nnum_processes: gpu",
            "ddp",
            set(),
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n zero_stage: 1\n offload_optimizer_device: none",
            "zero1",
            set(),
        ),
        (
            "- `Accelerate` version: 0.21.0\n- PyTorch version (GPU?): 2.0.1+cu117 (True)\n"
            "- `Accelerate` default config:\n\t- distributed_type: DEEPSPEED\n"
            "\t- deepspeed_config: {'zero_stage': 3, 'zero3_init_flag': True}",
            "zero3",
            {"torch=2.0.1"},
        ),
        (
            "Which type of machine are you using?\nmulti-GPU\n"
            "Do you want to use FullyShardedDataParallel? [yes/NO]: no^H^Hyes\n"
            "What should be your auto wrap policy?\nNO_WRAP\n",
            "fsdp-full",
            {"fsdp_wrap=none"},
        ),
    ],
)
def test_accelerate_is_read_in_all_its_forms(tmp_path, config, sharding, settings):
    strategy = check(write(tmp_path, {"config": config}), "config", *JOB, "--seq-len", 512)["strategy"]
    assert strategy["sharding"] == sharding
    assert settings <= set(strategy["set"])


FACTORY = (
    "### model\nmodel_name_or_path: /models/llama-7b\nquantization_bit: 4\nfinetuning_type: lora\n"
    "lora_target: all\ncutoff_len: 1024\nper_device_train_batch_size: 2\nbf16: True\n"
    "resume_from_checkpoint:\n"
)
AXOLOTL = (
    "base_model: huggyllama/llama-7b\nadapter: qlora\nlora_r: 8\nlora_target_linear: true\n"
    "sequence_len: 1024\nmicro_batch_size: 2\nbf16: auto\nfp16:\ndeepspeed:\nfsdp:\n"
    "gradient_checkpointing: true\n"
)
TRL = (
    "model_name_or_path: huggyllama/llama-7b\ntorch_dtype: bfloat16\nuse_peft: true\nload_in_4bit: true\n"
    "lora_target_modules:\n- all-linear\nmax_seq_length: 1024\nper_device_train_batch_size: 2\n"
    'gradient_checkpointing: true\nchat_template: "{% if x %}: {{ y }}\\n"\n'
)


@pytest.mark.parametrize(
    ("command", "config"),
    [
        ("llamafactory-cli train job.yaml", FACTORY),
        ("axolotl train job.yaml", AXOLOTL),
        ("accelerate launch sft.py --config job.yaml", TRL),
    ],
)
def test_each_frameworks_yaml_gives_the_same_job(tmp_path, command, config):
    result = check(write(tmp_path, {"job.yaml": config, "go.sh": command}), "go.sh", "--gpu", "a100-80gb", "--gpus", 2)
    expected = {
        "seq_len": 1024,
        "micro_batch": 2,
        "tuning": "qlora",
        "lora_targets": ["all-linear"],
        "checkpointing": 32,
        "precision": "pure-bf16",
        "sharding": "ddp",
    }
    assert expected.items() <= result["strategy"].items()
    assert (result["model"]["name"], result["findings"]) == ("llama-7b", [])


SAVINGS = {
    "bom": lambda text: b"\xef\xbb\xbf" + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "comments": lambda text: text.replace("\n", "\n# a note: 'with' \"quotes\n", 1).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, saving):
    clean = shutil.copytree(EXAMPLES / "zero3-load-order", tmp_path / "clean")
    write(
        clean,
        {
            "job.yaml": "output_dir: out\nper_device_train_batch_size: 2\n",
            "smi.csv": "NVIDIA A100-SXM4-80GB, 81920 MiB\n",
            "pip.txt": "torch==2.0.1\n",
            "oom.log": "x\nexitcode: -9\n",
        },
    )
    saved = tmp_path / "mes données à moi"
    saved.mkdir()
    for file in clean.iterdir():
        (saved / file.name).write_bytes(SAVINGS[saving](file.read_text()))
    names = ["launch.sh", "job.yaml", "smi.csv", "pip.txt", "oom.log"]
    expected, result = (check(tmp_path, *(folder / name for name in names)) for folder in (clean, saved))
    result["findings"] = [each for each in result["findings"] if each["code"] != "not-strict-json"]
    assert outcome(result) == outcome(expected)
    assert [(each["flag"], each["value"]) for each in result["sources"]] == [
        (each["flag"], each["value"]) for each in expected["sources"]
    ]


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\ndistributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n  zero3_init_flag: true\n```\n",
        "distributed_type: DEEPSPEED\ndeepspeed_config:\n    zero3_init_flag: true\n\tzero_stage: 3\n",
        "distributed_type: DEEPSPEED\ndeepspeed_config:\n\tzero3_init_flag: true\n  zero_stage: 3\n",
        "distributed_type: ' DEEPSPEED '\ndeepspeed_config:\n  zero_stage: \" 3 \"\n",
    ],
)
def test_yaml_as_people_paste_it_gives_the_clean_result(tmp_path, text):
    write(tmp_path, {"a.yaml": text, "b.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"})
    pasted, clean = (check(tmp_path, name, *JOB, "--seq-len", 64) for name in ("a.yaml", "b.yaml"))
    assert outcome(pasted) == outcome(clean)
