"""Conversations through chat templates: their ids, and which of them are targets."""

import json
import random
import shutil

import pytest
import transformers

from data_inputs import BYTES, THINKING, chat, encode_chats, learned, make_model, reference_ids
from reference.runs import write_lines
from tokenizing import TEXTS, encode, refusal

# Each is the tokenizer that it is for, a template, and what it makes of a plain answer up to the end of its turn.
FORMATS = {
    "default system message": (
        "smollm",
        "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n"
        "{% endif %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        lambda answer: answer + "<|im_end|>",
    ),
    "headers and a date": (
        "llama3",
        """{{- bos_token }}
        {%- set today = strftime_now("%Y") if strftime_now is defined else "2024" %}
        {%- if messages[0].role == "system" %}
            {%- set brief = messages[0].content | trim %}
            {%- set messages = messages[1:] %}
        {%- endif %}
        {#- A system message is always written. #}
        {{- "<|start_header_id|>system<|end_header_id|>\\n\\nYear: " ~ today ~ "\\n" ~ brief ~ "<|eot_id|>" }}
        {%- for turn in messages %}
            {{- "<|start_header_id|>" + turn.role + "<|end_header_id|>\\n\\n" + turn.content | trim + "<|eot_id|>" }}
        {%- endfor %}
        {{- "<|start_header_id|>assistant<|end_header_id|>\\n\\n" if add_generation_prompt }}""",
        lambda answer: answer.strip() + "<|eot_id|>",
    ),
    "brackets with no prompt": (
        "sentencepiece",
        """{% set turns = messages | rejectattr('role', 'equalto', 'system') | list %}
        {% for turn in turns %}
          {% if (turn.role == 'user') == (loop.index is even) %}{{ raise_exception('Take turns.') }}{% endif %}
          {% set brief = '<<' + messages[0].content + '>> ' if loop.first and turns != messages else '' %}
          {% if turn.role == 'user' %}{{ bos_token + '[INST] ' + (brief + turn.content).strip() + ' [/INST]' }}
          {%- else %}{{ ' ' + turn.content.strip() + ' ' + eos_token }}{% endif %}
        {% endfor %}""",
        lambda answer: f" {answer.strip()} </s>",
    ),
    "a last token after the turn's": (
        "gpt2",
        "{% for m in messages %}{{ '<|im_start|>' + m.role.title() + ':\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{{ '<|im_start|>Assistant:\n' if add_generation_prompt else eos_token }}",
        lambda answer: answer + "<|im_end|>",
    ),
}


def random_chats():
    draw = random.Random(0)
    contents = [*TEXTS[:5], "x<|im_end\nassistant\ny</ s>z<think>.", "Yes", "Yes", "assistant", "1. One\n2. Two\n"]
    system = [{"role": "system", "content": "You are terse."}]
    return [system * draw.randrange(2) + chat(*draw.choices(contents, k=draw.randrange(2, 8))) for _ in range(40)]


def answers(turns):
    return [turn["content"] for turn in turns if turn["role"] == "assistant"]


@pytest.mark.parametrize("name", FORMATS)
def test_chats_equal_apply_chat_template_and_only_answers_are_targets(name, tmp_path):
    style, template, expected = FORMATS[name]
    tokenizer = make_model(tmp_path, style, template)
    chats = random_chats()
    for turns, sample in zip(chats, encode_chats(tmp_path, chats), strict=True):
        assert sample["ids"] == reference_ids(tokenizer, turns)
        assert learned(sample, tokenizer) == [expected(answer) for answer in answers(turns)]


@pytest.mark.parametrize("opens_thought", [False, True])
def test_answers_are_found_where_the_last_turn_is_written_differently(opens_thought, tmp_path):
    template = THINKING.replace(r"assistant\n'", r"assistant\n<think>\n'") if opens_thought else THINKING
    tokenizer = make_model(tmp_path, "qwen", template)
    chats = [
        chat("A?", "<think>\nhm\n</think>\n\nA.", "B?", "<table>", "C?", "<think>\nso\n</think>\n\nC."),
        chat("D?", "D."),
    ]
    chats.append([*chat("E?"), {"role": "assistant", "content": "E.", "reasoning": "well"}])
    samples = encode_chats(tmp_path, chats)
    # A plain answer needs a sample of its own only where its real prompt opens a thought.
    excerpts = [chats[0][:2], *([chats[0][:4]] if opens_thought else []), *chats]
    assert [sample["ids"] for sample in samples] == [reference_ids(tokenizer, turns) for turns in excerpts]
    opening = "" if opens_thought else "<think>\n"
    # Two line ends are one token here, so after an empty thought the prompt's own belongs to the answer.
    assert [text for sample in samples for text in learned(sample, tokenizer)] == [
        opening + "hm\n</think>\n\nA.<|im_end|>",
        ("\n\n</think>\n\n" if opens_thought else "") + "<table><|im_end|>",
        opening + "so\n</think>\n\nC.<|im_end|>",
        (opening or "\n") + "\n</think>\n\nD.<|im_end|>",
        opening + "well\n</think>\n\nE.<|im_end|>",
    ]


def test_tool_calls_are_learned_and_their_results_are_not(tmp_path):
    tokenizer = make_model(tmp_path, "qwen", THINKING)
    tools = [{"type": "function", "function": {"name": "größe", "description": "", "limit": 1.0}}]
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "größe", "arguments": {"x": 1}}}],
    }
    turns = [*chat("Size?"), call, {"role": "tool", "content": "9"}, {"role": "assistant", "content": "Nine."}]
    records = [{"messages": turns, "tools": form} for form in (tools, json.dumps(tools))]
    listed, quoted = encode(tmp_path, write_lines(tmp_path / "data.jsonl", records))
    assert listed["ids"] == quoted["ids"] == reference_ids(tokenizer, turns, tools=tools)
    assert learned(listed, tokenizer) == [
        'call {"name": "größe", "arguments": {"x": 1}}<|im_end|>',
        "<think>\n\n</think>\n\nNine.<|im_end|>",
    ]


@pytest.mark.parametrize("marks_the_end", [False, True])
def test_generation_blocks_give_transformers_mask_with_the_end_of_the_turn(marks_the_end, tmp_path):
    start = "{% for m in messages %}{{ m.role }}: {% if m.role != 'assistant' %}{{ m.content }}<|im_end|>{% else %}"
    marked = start + "{% generation %}> {{ m.content }}<|im_end|>{% endgeneration %}{% endif %}{% endfor %}"
    unmarked = marked.replace("<|im_end|>{% endgeneration %}", "{% endgeneration %}<|im_end|>")
    tokenizer = make_model(tmp_path, "gpt2", marked if marks_the_end else unmarked)
    chats = random_chats()
    for turns, sample in zip(chats, encode_chats(tmp_path, chats), strict=True):
        expected = tokenizer.apply_chat_template(turns, chat_template=marked, return_assistant_tokens_mask=True)
        assert sample["ids"] == expected["input_ids"]
        assert [int(id >= 0) for id in sample["targets"][:-1]] == expected["assistant_masks"][1:]


def test_every_form_of_a_conversation_gives_the_same_sample(tmp_path):
    tokenizer = make_model(tmp_path, *FORMATS["default system message"][:2])
    turns = [{"role": "system", "content": "Sum."}, *chat("Hi", "Yo", "Add\n\n1 and 2", "3")]
    names = {"system": "system", "user": "Human", "assistant": "gpt"}
    share_gpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in turns]
    records = [
        {"messages": turns, "text": "rendered elsewhere", "id": 7},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}], "name": None} for turn in turns]},
        {"conversations": share_gpt},
        {"conversations": share_gpt[1:], "system": "Sum.", "tools": ""},
        {"system": "Sum.", "history": [["Hi", "Yo"]], "instruction": "Add", "input": "1 and 2", "output": 3},
    ]
    for sample in encode(tmp_path, write_lines(tmp_path / "data.jsonl", records)):
        assert sample["ids"] == reference_ids(tokenizer, turns)
        assert learned(sample, tokenizer) == ["Yo<|im_end|>", "3<|im_end|>"]

    turns[2]["weight"] = 0
    weighted, greeted = encode_chats(tmp_path, [turns, chat("", "Welcome", "Q", "A")[1:]])
    assert (learned(weighted, tokenizer), learned(greeted, tokenizer)) == (["3<|im_end|>"], ["A<|im_end|>"])


@pytest.mark.parametrize(
    ("style", "name", "stop"),
    [
        ("smollm", "chatml", "<|im_end|>"),
        ("llama3", "llama3", "<|eot_id|>"),
        ("sentencepiece", "zephyr", "</s>"),
        ("sentencepiece", "alpaca", "</s>"),
        ("gpt2", "alpaca", "<end>"),
        ("gpt2", "file", "<|im_end|>"),
    ],
)
def test_the_output_carries_the_chosen_template_and_its_stop_ids(style, name, stop, tmp_path):
    model = tmp_path / "model"
    make_model(model, style, "the model's own, which is not used")
    (model / "generation_config.json").write_text('{"eos_token_id": 5, "max_length": 9, "_from_model_config": true}')
    (tmp_path / "file").write_text(FORMATS["default system message"][1])
    output = shutil.copytree(model, tmp_path / "output")
    chats = random_chats()
    samples = encode_chats(model, chats, chat_template=tmp_path / name if name == "file" else name, output=output)

    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    for turns, sample in zip(chats, samples, strict=True):
        assert sample["ids"] == reference_ids(tokenizer, turns)
        assert sample["ids"][: len(tokenizer.encode(""))] == tokenizer.encode("")
        assert [text.removesuffix(stop).strip() for text in learned(sample, tokenizer)] == [
            answer.strip() for answer in answers(turns)
        ]
        assert all(text.endswith(stop) for text in learned(sample, tokenizer))
    generation = transformers.GenerationConfig.from_pretrained(output)
    assert (generation.eos_token_id, generation.max_length) == ([5, tokenizer.convert_tokens_to_ids(stop)], 9)
    assert json.loads((output / "tokenizer_config.json").read_text())["chat_template"] == tokenizer.chat_template


def test_the_models_template_is_found_in_each_of_its_files(tmp_path):
    template = FORMATS["default system message"][1]
    make_model(tmp_path, "smollm", template)
    expected = encode_chats(tmp_path, [chat("Q", "A")])
    (tmp_path / "chat_template.jinja").unlink()
    assert "chats.jsonl:1: a conversation needs a chat template" in refusal(tmp_path, tmp_path / "chats.jsonl")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert encode_chats(tmp_path, [chat("Q", "A")]) == expected
    (tmp_path / "chat_template.json").unlink()
    for form in (template, [{"name": "rag", "template": "other"}, {"name": "default", "template": template}]):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": form}))
        assert encode_chats(tmp_path, [chat("Q", "A")]) == expected


def test_a_template_prints_the_time_that_it_is_given(tmp_path):
    tokenizer = make_model(tmp_path, *FORMATS["headers and a date"][:2])
    (sample,) = encode_chats(tmp_path, [chat("Q", "A")], unix_time=1_000_000_000)
    assert "Year: 2001\n" in tokenizer.decode(sample["ids"])


TURNS = "{% for m in messages %}BEFORE{{ m.content }}AFTER{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("chatml", "an answer is followed by '<|im_end|>', which is no single token"),
        ("chatlm", "'chatlm' is not a file, nor one of alpaca, chatml, llama3, zephyr"),
        ("{{ messages[0].content }}", "leaves an answer out"),
        ("\n{{ messages | batch(2) }}", "mine.jinja:2: the filter 'batch' is not supported"),
        (
            TURNS.replace("BEFORE", "{{ loop.length }}").replace("AFTER", "<|end|>"),
            "data.jsonl:1: MINE: writes what comes before message 2 in one way",
        ),
        (
            TURNS.replace("BEFORE", "{{ raise_exception('No R.') if m.content == 'R' }}").replace("AFTER", "<|end|>"),
            "data.jsonl:2: MINE:1: the template says: No R.",
        ),
    ],
)
def test_a_template_that_cannot_be_reproduced_is_refused(template, cause, tmp_path):
    mine = tmp_path / "mine.jinja"
    mine.write_text(template)
    data = write_lines(tmp_path / "data.jsonl", [{"messages": chat("Q", "A")}, {"messages": chat("R", "A")}])
    assert cause.replace("MINE", str(mine)) in refusal(BYTES, data, chat_template=mine if "{" in template else template)
