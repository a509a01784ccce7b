"""Trains small tokenizers, and runs ours."""

import io
import json
import subprocess

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from reference.runs import BIN, ROOT

TEXTS = [
    "It's 2024, and we'LL pay $1,234.56 for  two   spaces.",
    "café cafe\u0301 Ångström naïve",
    "日本語のテキスト、中文。한국어 ٣٤ ½",
    "👩\u200d👩\u200d👧 🙂🙂",
    "def f(x):\r\n\treturn x  \n\n\n    # done\u00a0\u2028",
    "a<end>b <end> c  <mask>  d<en",
    "\x00\x1f\x7f\x85\xad",
    " " * 300 + "a" * 3000,
]
WORDS = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def tokenize(folder, data, **options):
    command = [BIN / "headroom-tokenize", folder, data, json.dumps(options, default=str)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def encode(folder, data, **options):
    done = tokenize(folder, data, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def refusal(folder, data, **options):
    done = tokenize(folder, data, **options)
    assert done.returncode == 2, done.stderr
    return done.stderr


def train_tokenizer(style, folder):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.ByteLevel(add_prefix_space=style == "prefixed")
    steps = {"gpt2": [words], "prefixed": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        steps.get(style, [pre_tokenizers.Split(Regex(WORDS), "isolated"), bytes_only])
    )
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<start>", "<end>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([*TEXTS, (ROOT / "examples" / "alpaca.json").read_text()], trainer)
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)])
    if style == "llama3":
        template = processors.TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    return tokenizer


def train_sentencepiece(folder, model_type="llama", settings=None, **config):
    """With Llama's settings, unless others are given."""
    lines = [*TEXTS[:-1], "x" + " " * 40, *(ROOT / "examples" / "alpaca.json").read_text().splitlines()]
    llama = {
        "model_type": "bpe",
        "vocab_size": 900,
        "byte_fallback": True,
        "split_digits": True,
        "allow_whitespace_only_pieces": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, num_threads=1, **llama | (settings or {})
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | names | config))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
