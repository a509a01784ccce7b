"""From records to samples: cutting, packing, holding out and showing them."""

import itertools
import random

import pytest

from data_inputs import BYTES, chat, make_model
from reference.runs import write_lines
from tokenizing import encode, refusal, tokenize


def test_truncated_and_skipped_samples_are_counted(tmp_path):
    chats = [chat("Q", "A"), chat("Q", "A" * 99), chat("Q" * 99, "A"), chat("Q"), []]
    data = write_lines(tmp_path / "data.jsonl", [*({"messages": turns} for turns in chats), {"text": " "}])
    done = tokenize(BYTES, data, chat_template="zephyr", seq_len=40, overlong="cut")
    assert "2 samples, 69 tokens, the longest 40; 1 cut to 40 tokens; 4 skipped" in done.stderr
    assert "raise --seq-len" in refusal(BYTES, data, chat_template="zephyr", seq_len=9)


def test_packing_keeps_every_sample_whole_and_cuts_long_text(tmp_path):
    draw = random.Random(0)
    records = [{"input_ids": [index, *draw.choices(range(256), k=draw.randrange(9, 60))]} for index in range(200)]
    text = "".join(draw.choices("abc ", k=300))
    data = write_lines(tmp_path / "data.jsonl", [*records, {"text": text}])
    samples = encode(BYTES, data, packs=True, seq_len=128)
    lengths = [sum(len(s["ids"]) for s in group) for _, group in itertools.groupby(samples, lambda s: s["sequence"])]
    assert max(lengths) <= 128
    assert len(lengths) <= sum(lengths) / 128 + 2
    ids = [*text.encode(), 256]
    expected = [(ids[start : start + 128], [*ids, -100][start + 1 : start + 129]) for start in (0, 128, 256)]
    expected += [(record["input_ids"], [*record["input_ids"][1:], -100]) for record in records]
    assert sorted((sample["ids"], sample["targets"]) for sample in samples) == sorted(expected)


def test_the_length_comes_from_the_data_unless_it_is_given(tmp_path):
    def chosen(tokens, **options):
        data = write_lines(tmp_path / "data.jsonl", [{"input_ids": [1] * tokens}])
        (totals,) = encode(tmp_path, data, quiet=True, **options)
        return totals["seq_len"], totals["assumption"]

    (tmp_path / "config.json").write_text('{"max_position_embeddings": 3000}')
    longer = write_lines(tmp_path / "eval.jsonl", [{"input_ids": [1] * 70}])
    assert chosen(50) == (50, "--seq-len 50, the longest sample")
    assert chosen(50, eval_file=longer)[0] == 70
    assert chosen(50, seq_len=64) == (64, "")
    assert chosen(50, packs=True) == (2048, "--seq-len 2048, for packing")
    assert chosen(4000, packs=True, overlong="cut") == (3000, "--seq-len 3000, the longest sample")


@pytest.mark.parametrize("style", ["gpt2", "smollm", "llama3", "sentencepiece"])
@pytest.mark.parametrize(
    "words", [["the", "ocean", "1", " ", "is.\n\n", "café"], ["日本語。\n", "の"]], ids=["words", "lines"]
)
def test_a_txt_file_is_one_text_cut_into_samples(style, words, tmp_path):
    tokenizer = make_model(tmp_path, style)
    text = (" " if len(words) > 2 else "").join(random.Random(0).choices(words, k=45_000))
    (tmp_path / "book.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    samples = encode(tmp_path, tmp_path / "book.txt", seq_len=500)
    start = tokenizer.encode("")
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert {len(sample["ids"]) for sample in samples[:-1]} == {500}
    assert all(sample["ids"][: len(start)] == start for sample in samples)
    assert [id for sample in samples for id in sample["targets"] if id >= 0] == ids[1:]


def test_a_split_holds_out_whole_records_by_the_seed(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", ({"text": chr(65 + index) * 50} for index in range(40)))

    def split(**options):
        samples = encode(BYTES, data, packs=True, seq_len=32, **{"eval_split": 0.25} | options)
        assert len(samples) == 80
        return [{sample["ids"][0] for sample in samples if key in sample} for key in ("sequence", "eval_sequence")]

    train, held_out = split(seed=1)
    assert (len(train), len(held_out)) == (30, 10)
    assert split(seed=1) == [train, held_out] != split(seed=2)
    assert len(split(eval_split=0.001)[1]) == 1
    assert "not both" in refusal(BYTES, data, eval_split=0.1, eval_file=data)


def test_the_shown_sample_marks_its_targets_and_escapes_controls(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"messages": chat("Hi \x1b[2J\u202e", "Né\n" + "o" * 300)}])
    shown = tokenize(BYTES, data, chat_template="zephyr", shows=True).stderr.splitlines()
    assert shown[2:] == [
        "The first sample has 341 tokens and 305 targets:",
        r"  given  | <|user|>\n",
        r"  given  | Hi \x1b[2J\u202e<|end|>\n",
        r"  given  | <|assistant|>\n",
        r"  target | Né\n",
        "  target | " + "o" * 56,
        "         : 185 tokens more",
        "  target | " + "o" * 59 + "<|end|>",
        r"  given  | \n",
    ]
