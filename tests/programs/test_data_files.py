"""Reading data files: their forms and encodings, and bad records."""

import json
import os
import subprocess

import pytest

from data_inputs import BYTES, chat
from reference.runs import BIN, write_lines
from tokenizing import encode, refusal


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "Hi"}, '"messages" must be a list'),
        ({"messages": [{"role": "user"}]}, '"messages"[0]: "content" is missing'),
        ({"conversations": [{"from": "narrator", "value": ""}]}, '"conversations"[0]: "from" is \'narrator\''),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, '"messages"[0]: "content"[0]: "type" must'),
        ({"messages": chat(*"ab" * 1025)}, '"messages" has more than 2048 messages'),
        ({"instruction": "Hi"}, '"output" is missing'),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, cause, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"messages": chat("Q", "A")}, record])
    assert f"data.jsonl:2: {cause}" in refusal(BYTES, data, chat_template="zephyr")


def test_data_as_people_save_it_gives_the_clean_result(tmp_path):
    # Long enough that every kind of byte falls on the edge of a buffer somewhere.
    records = [{"instruction": f'é🙂 "{index}\\', "output": "}" * (1 + index % 7)} for index in range(4000)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    forms = [
        "\n".join(lines).encode(),
        ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        "\r\n".join(lines).encode("utf-16"),
        ("\ufeff" + "\n".join(lines)).encode("utf-16-be"),
        json.dumps([record | {"input": None, "id": {"a": [1]}} for record in records], indent=2).encode(),
        json.dumps([record | {"input": float("nan")} for record in records]).encode(),
    ]
    results = []
    for threads, form in enumerate(forms, 1):
        (tmp_path / "data.txt").write_bytes(form)
        results += encode(BYTES, tmp_path / "data.txt", quiet=True, threads=threads)
    assert results[0]["sequences"] == len(records)
    assert results == [results[0]] * len(forms)
    records[1234]["output"] += "."
    assert encode(BYTES, write_lines(tmp_path / "other.jsonl", records), quiet=True) != results[:1]


def test_a_txt_file_in_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "book.txt").write_bytes("one\ntwo\ncafé\nfour".encode("cp1252"))
    assert "book.txt:3: the text is not UTF-8" in refusal(BYTES, tmp_path / "book.txt")


def test_a_file_streams_through_less_memory_than_it_has_bytes(tmp_path):
    """A list on one line, from a pipe, with a heap of half its size."""
    record = json.dumps({"input_ids": [1, 2], "note": "x" * 100_000}).encode()
    os.mkfifo(tmp_path / "data.json")
    limit = 'ulimit -d 25000 && exec "$@"'
    command = ["bash", "-c", limit, "-", BIN / "headroom-tokenize", BYTES, tmp_path / "data.json", '{"threads": 1}']
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        with (tmp_path / "data.json").open("wb") as pipe:
            pipe.writelines([b"[", *[record + b","] * 500, b"]"])
        assert len(process.communicate()[0].splitlines()) == 500
