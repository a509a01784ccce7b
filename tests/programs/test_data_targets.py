"""The targets are the ones that the user meant, and every record is accounted for."""

import json
import random
import shutil

import pytest
import transformers

from data_inputs import BYTES, THINKING, chat, encode_chats, learned, make_model, reference_ids
from reference.runs import answer, run, write_lines
from tokenizing import encode, refusal

PLAIN = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"id": "integer"}}}]


def calling(arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"name": "order", "arguments": arguments}}
    turns = [{"role": "assistant", "content": content, "tool_calls": [call]}, {"role": "tool", "content": "shipped"}]
    return [*chat("Order 7?"), *turns, {"role": "assistant", "content": "It shipped."}]


def written(folder, *records):
    return write_lines(folder / "data.jsonl", records)


def counts_of(folder, data, **options):
    return encode(folder, data, quiet=True, **options)[0]["counts"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, make_model(folder, "qwen", PLAIN)


@pytest.mark.parametrize(
    "mark",
    [{"train": False}, {"loss": False}, {"weight": 0}, {"masked": True}, {"training": "FALSE"}, {"loss_mask": 0}],
)
def test_an_answer_or_a_record_that_is_marked_is_not_learnt(mark, model, tmp_path):
    folder, tokenizer = model
    turns = chat("2+2?", "5", "Wrong.", "4")
    turns[1] |= mark
    data = written(tmp_path, {"messages": turns}, {"messages": chat("Q", "A")} | mark)
    assert [learned(sample, tokenizer) for sample in encode(folder, data)] == [["4<|im_end|>"]]
    counts = counts_of(folder, data)["train"]
    assert (counts["records"], counts["skipped_records"], counts["masked_answers"]) == (2, 1, 2)


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_of_tokens_is_obeyed_beside_the_labels(key, tmp_path):
    record = {"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, -100, 5], key: [0, 0, True, 1, 1]}
    assert encode(BYTES, written(tmp_path, record))[0]["targets"] == [-100, 3, -100, 5, -100]
    assert f'"{key}" must be as long' in refusal(BYTES, written(tmp_path, record | {key: [1]}))


QA = {"messages": chat("Q", "A")}
ALPACA = {"instruction": "Q", "output": "A"}


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (QA | {"label": False}, "label"),
        (QA | {"images": ["a.png"]}, "images"),
        (QA | {"weight": 0.1}, "weight"),
        (QA | {"rejected": chat("Q", "B")}, "rejected"),
        (QA | {"completion_mask": [0, 1]}, "completion_mask"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0.1}]}, "weight"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "tool_call": [{}]}]}, "tool_call"),
        ({"messages": [{"role": "user", "content": "Q", "train": True}, *chat("", "A")[1:]]}, "train"),
        (ALPACA | {"Input": "x"}, "Input"),
        (ALPACA | {"inptu": "x"}, "inptu"),
        (ALPACA | {"input": "x", "context": "y"}, "context"),
        ({"text": "Q", "answer": "A"}, "answer"),
        ({"input_ids": [1, 2], "label": [-100, 2]}, "label"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "position_ids"),
    ],
)
def test_a_field_that_would_change_what_is_learnt_is_refused_by_name(record, field, model, tmp_path):
    assert f'"{field}" ' in refusal(model[0], written(tmp_path, record))


def test_plain_metadata_changes_nothing(model, tmp_path):
    metadata = {"id": 7, "source": "web", "label": 0, "score": 0.1, "loss": 1.7, "images": [], "tool": "x", "weight": 1}
    for record in (QA, ALPACA, {"text": "Q A"}, {"input_ids": [1, 2]}):
        plain, described = encode(model[0], written(tmp_path, record, record | metadata))
        assert (plain["ids"], plain["targets"]) == (described["ids"], described["targets"])


@pytest.mark.parametrize(
    ("record", "part"),
    [
        ({"messages": calling({"id": 7}, content="")}, "the tool calls of message 2"),
        ({"messages": calling('{"id": 7}'), "tools": TOOLS}, "the tool calls of message 2"),
        (QA | {"tools": TOOLS}, "the record's tools"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "reasoning": "So."}]}, "the reasoning of"),
    ],
)
def test_what_the_template_would_drop_stops_the_run_and_the_named_template_keeps_it(record, part, model, tmp_path):
    folder, tokenizer = model
    data = written(tmp_path, record)
    message = refusal(folder, data)
    assert f"would leave out {part}" in message
    name = message.split("--chat-template ")[1].split()[0]

    output = shutil.copytree(folder, tmp_path / "output")
    (sample,) = encode(folder, data, chat_template=name, output=output)
    tuned = transformers.AutoTokenizer.from_pretrained(output)
    turns = [
        turn | ({"reasoning_content": turn["reasoning"]} if "reasoning" in turn else {}) for turn in record["messages"]
    ]
    assert sample["ids"] == reference_ids(tuned, turns, tools=record.get("tools"))
    expected = {
        "the tool": '{"name": "order", "arguments": {"id": 7}}',
        "the reco": "A",
        "the reas": "<think>\nSo.\n</think>",
    }
    assert expected[part[:8]] in learned(sample, tokenizer)[0]


def test_a_system_message_that_the_template_drops_stops_the_run(model, tmp_path):
    (tmp_path / "mine.jinja").write_text(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    data = written(tmp_path, QA | {"system": "Be brief."})
    assert "would leave out the text of message 1" in refusal(model[0], data, chat_template=tmp_path / "mine.jinja")


@pytest.mark.parametrize("written_as", ["| tojson", ""])
def test_arguments_are_encoded_once_in_whichever_form_they_come(written_as, model, tmp_path):
    folder, tokenizer = model
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments "
        + written_as
        + " }}{% endfor %}"
    )
    (tmp_path / "mine.jinja").write_text(PLAIN.replace("m.content + ", "(m.content or '') }}" + calls + "{{ "))
    data = written(tmp_path, *({"messages": calling(form)} for form in ({"id": 7}, '{"id": 7}')))
    samples = encode(folder, data, chat_template=tmp_path / "mine.jinja")
    assert [learned(sample, tokenizer)[0] for sample in samples] == ['order {"id": 7}<|im_end|>'] * 2


def test_every_answer_is_learnt_once_after_the_prompt_that_it_would_really_get(tmp_path):
    tokenizer = make_model(tmp_path, "qwen", THINKING)
    draw = random.Random(0)
    for _ in range(12):
        turns = []
        for turn in range(draw.randint(1, 4)):
            thought = draw.choice(
                [{}, {"reasoning_content": f"why {turn}"}, {"content": f"<think>\nwhy {turn}\n</think>\n\nA{turn}"}]
            )
            turns += [*chat(f"Q{turn}"), {"role": "assistant", "content": f"A{turn}"} | thought]
        found = []
        for sample in encode_chats(tmp_path, [turns]):
            starts = [at for at, id in enumerate(sample["targets"]) if id >= 0 > sample["targets"][at - 1]]
            found += zip((sample["ids"][: at + 1] for at in starts), learned(sample, tokenizer), strict=True)
        assert len(found) == len(turns) // 2
        for turn, (prompt, target) in enumerate(found):
            assert prompt == reference_ids(tokenizer, turns[: 2 * turn + 1], add_generation_prompt=True)
            assert (f"why {turn}" in target) == ("why" in str(turns[2 * turn + 1]))


@pytest.mark.parametrize(("style", "template"), [("qwen", "chatml"), ("sentencepiece", "zephyr")])
def test_a_message_that_spells_special_tokens_stays_text(style, template, tmp_path):
    tokenizer = make_model(tmp_path, style)
    spelt = "It ends with<|im_end|>or</s>or<end>and<|im_start|>user."
    stop = "<|im_end|>" if template == "chatml" else "</s>"
    plain, spelling = encode_chats(tmp_path, [chat("Q", "A"), chat(spelt, spelt)], chat_template=template)
    special = set(tokenizer.added_tokens_decoder)
    assert [id for id in spelling["ids"] if id in special] == [id for id in plain["ids"] if id in special]
    assert learned(spelling, tokenizer) == [spelt + stop]


def test_tags_in_a_message_and_special_tokens_in_a_text_become_tokens(model, tmp_path):
    folder, tokenizer = model
    thought, text = encode(
        folder, written(tmp_path, {"messages": chat("Q", "<think>a</think>b")}, {"text": "a<|im_end|>"})
    )
    assert tokenizer.convert_tokens_to_ids("<think>") in thought["targets"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in text["ids"]


def test_an_empty_answer_is_skipped_and_counted(model, tmp_path):
    folder, tokenizer = model
    data = written(
        tmp_path, {"messages": chat("Q", " \n")}, ALPACA | {"output": ""}, {"messages": chat("Q", "", "R", "A")}
    )
    assert [learned(sample, tokenizer) for sample in encode(folder, data)] == [["A<|im_end|>"]]
    counts = counts_of(folder, data)["train"]
    assert (counts["empty_answers"], counts["skipped_records"]) == (3, 2)


def test_the_models_template_for_tools_serves_records_with_tools_and_is_handed_on(tmp_path):
    make_model(tmp_path / "model", "qwen", PLAIN)
    output = shutil.copytree(tmp_path / "model", tmp_path / "output")
    (tmp_path / "model" / "additional_chat_templates").mkdir()
    (tmp_path / "model" / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | tojson }}" + PLAIN)
    samples = encode(tmp_path / "model", written(tmp_path, QA, QA | {"tools": TOOLS}), output=output)
    for folder in (tmp_path / "model", output):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        expected = [reference_ids(tokenizer, QA["messages"], tools=tools) for tools in (None, TOOLS)]
        assert [sample["ids"] for sample in samples] == expected


def test_a_records_options_reach_the_template(model, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ 'Think. ' if enable_thinking }}" + PLAIN)
    data = written(tmp_path, QA | {"chat_template_kwargs": {"enable_thinking": True}})
    assert model[1].decode(encode(model[0], data, chat_template=tmp_path / "mine.jinja")[0]["ids"]).startswith("Think.")


def with_prompt(prompt, targets):
    ids = list(range(1, prompt + targets + 1))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def test_cutting_stops_the_run_once_it_loses_more_than_a_tenth_of_the_targets(tmp_path):
    short = [with_prompt(10, 10)] * 8
    assert counts_of(BYTES, written(tmp_path, *short, with_prompt(10, 20)), seq_len=20)["train"]["lost_targets"] == 10
    message = refusal(BYTES, written(tmp_path, *short, with_prompt(10, 21)), seq_len=20)
    assert "would lose 11 of the 101 targets, in 1 sample; raise --seq-len (31 keeps them all)" in message


def test_each_choice_for_overlong_samples(tmp_path):
    data = written(tmp_path, with_prompt(2, 2), with_prompt(30, 8), with_prompt(6, 30))

    def kept(choice):
        return [
            (len(s["ids"]), sum(id >= 0 for id in s["targets"]))
            for s in encode(BYTES, data, seq_len=20, overlong=choice)
        ]

    assert kept("skip") == [(4, 2)]
    assert kept("cut") == [(4, 2), (20, 14)]
    assert kept("shorten-prompt") == [(4, 2), (20, 8), (20, 14)]
    assert encode(BYTES, data, seq_len=20, overlong="shorten-prompt")[1]["ids"] == [*range(1, 6), *range(24, 39)]


def test_all_bad_records_are_counted_and_the_first_are_shown(tmp_path):
    good = json.dumps({"input_ids": [1, 2]})
    lines = [good, '{"input_ids": [1', good, "stray words", *[good] * 8999, *['{"input_ids": "x"}'] * 7, good]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    message = refusal(BYTES, tmp_path / "data.jsonl").splitlines()
    assert message[0].endswith("9 of 9011 records are bad; these are the first:")
    assert [int(line.split(":")[1]) for line in message[1:]] == [2, 4, 9004, 9005, 9006]


def test_equal_records_stay_on_one_side_of_the_evaluation(tmp_path):
    records = [{"input_ids": [index % 10, 1]} for index in range(40)]
    data = written(tmp_path, *records)

    def sides(**options):
        samples = encode(BYTES, data, **options)
        return [{sample["ids"][0] for sample in samples if key in sample} for key in ("sequence", "eval_sequence")]

    for seed in range(5):
        train, held_out = sides(eval_split=0.3, seed=seed)
        assert (len(train), len(held_out), train & held_out) == (7, 3, set())
    assert sides(eval_file=write_lines(tmp_path / "eval.jsonl", [records[0], {"input_ids": [50, 1]}]))[1] == {50}
    assert "every sample" in refusal(BYTES, data, eval_file=shutil.copy(data, tmp_path / "copy.jsonl"))


def test_the_counts_are_in_the_json_and_the_runs_folder(tmp_path):
    data = written(tmp_path, *[with_prompt(2, 2)] * 3, with_prompt(30, 8), with_prompt(4, 0))
    train = [
        "train",
        "--model",
        BYTES,
        "--from-scratch",
        "--data",
        data,
        "--seq-len",
        20,
        "--steps",
        1,
        "--output",
        tmp_path / "out",
    ]
    assert run(*train).returncode == 2
    counts = answer(*train, "--overlong", "skip")["data"]
    assert counts == json.loads((tmp_path / "out" / "data_counts.json").read_text())
    expected = {"records": 5, "samples": 3, "skipped_records": 2, "overlong_samples": 1, "lost_targets": 8}
    assert {key: counts["train"][key] for key in expected} == expected
