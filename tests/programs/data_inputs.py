"""Tokenizers and conversations for the tests of data."""

import itertools
import json

import transformers
from tokenizers import decoders

from reference.runs import ROOT
from tokenizing import train_sentencepiece, train_tokenizer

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
