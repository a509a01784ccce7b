"""Tokenizers and conversations for the tests of data."""

import itertools
import json

import transformers
from tokenizers import decoders

from reference.runs import ROOT, write_lines
from tokenizing import encode, train_sentencepiece, train_tokenizer

BYTES = ROOT / "examples" / "tiny-model"  # each byte is a token, and 256 is the end
MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<think>",
    "</think>",
]


def make_model(folder, style, template=None):
    folder.mkdir(exist_ok=True)
    if style == "sentencepiece":
        train_sentencepiece(folder)
    else:
        tokenizer = train_tokenizer(style, folder)
        tokenizer.add_special_tokens(MARKERS)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<start>", "eos_token": "<end>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return transformers.AutoTokenizer.from_pretrained(folder)


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


# Only answers after the last question keep their thoughts, and the last always has one.
THINKING = r"""{%- set found = namespace(question=-1) %}
{%- for turn in messages[::-1] %}
  {%- if found.question < 0 and turn.role == 'user' %}{% set found.question = loop.revindex0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ tool | tojson + '\n' }}{% endfor %}
{%- for turn in messages %}
  {%- set parts = (turn.content or '').split('</think>') if turn.role == 'assistant' else [turn.content] %}
  {%- set thought = turn.reasoning_content or (parts[0].split('<think>')[-1] if parts | length > 1 else '') %}
  {{- '<|im_start|>' + turn.role + '\n' }}
  {%- if turn.role == 'assistant' and loop.index0 > found.question and (thought or loop.last) %}
    {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' }}
  {%- endif %}
  {{- parts[-1].lstrip('\n') }}
  {%- for call in turn.tool_calls %}{{ 'call ' + call.function | tojson }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def encode_chats(folder, chats, **options):
    return encode(folder, write_lines(folder / "chats.jsonl", ({"messages": turns} for turns in chats)), **options)


def learned(sample, tokenizer):
    """The text of each run of targets."""
    assert all(target in (-100, id) for target, id in zip(sample["targets"], [*sample["ids"][1:], -100], strict=True))
    runs = [list(run) for is_target, run in itertools.groupby(sample["targets"], lambda id: id >= 0) if is_target]
    # The first token keeps a run's leading space from being dropped.
    return [tokenizer.decode([1, *run]).removeprefix(tokenizer.decode([1])) for run in runs]


def reference_ids(tokenizer, turns, **options):
    return tokenizer.apply_chat_template(turns, return_dict=False, **options)
