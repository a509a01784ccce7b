"""Finds the longest sequence that a trainer's data gives."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def _datasets_of(trainer: Any) -> list[Any]:
    held_out = trainer.eval_dataset
    datasets = [trainer.train_dataset, *(held_out.values() if isinstance(held_out, dict) else [held_out])]
    return [dataset for dataset in datasets if dataset is not None]


def _tokens_in(record: Mapping[str, Any]) -> int:
    """A record of TRL's may keep its prompt apart from its answers, and each answer then follows the prompt."""
    lengths = {key: len(value) for key, value in record.items() if _holds_ids(key)}
    prompt_tokens = max((length for key, length in lengths.items() if key.startswith("prompt")), default=0)
    answers = [length for key, length in lengths.items() if not key.startswith("prompt")]
    return prompt_tokens + max(answers) if answers else 0


def _holds_ids(column: str) -> bool:
    return column.endswith("_ids") and column not in {"position_ids", "token_type_ids"}


def _records_of(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "select_columns") and dataset.format["type"] != "custom":
        # Arrow gives NumPy arrays without making a Python object of each token.
        yield from dataset.select_columns(list(filter(_holds_ids, dataset.column_names))).with_format("numpy")
    else:
        yield from (dataset[index] for index in range(len(dataset)))


def _collated_tokens(trainer: Any, record: Mapping[str, Any]) -> int:
    """The collator has the last word, since it may pad or cut. Like Trainer, this keeps text away from it."""
    if trainer.args.remove_unused_columns:
        trainer._set_signature_columns_if_needed()
        record = {key: value for key, value in record.items() if key in trainer._signature_columns}
    with torch.random.fork_rng(devices=[]):
        batch = trainer.data_collator([dict(record)])
    return int(max(value.shape[-1] for key, value in batch.items() if key.endswith("input_ids")))


def _prompt_tokens(trainer: Any, prompt: Any) -> int:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if isinstance(prompt, str):
        return len(tokenizer(prompt)["input_ids"])
    options = getattr(trainer, "chat_template_kwargs", {}) | {"tools": getattr(trainer, "tools", None) or None}
    options["chat_template"] = getattr(trainer, "chat_template", None)
    return len(
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
    )


def _longest_generated(trainer: Any, dataset: Any) -> int:
    """GRPO keeps its prompts as text, and generates up to a fixed number of tokens after each."""
    prompt_tokens = max(_prompt_tokens(trainer, record["prompt"]) for record in dataset)
    return int(prompt_tokens + trainer.args.max_completion_length)


def _longest_collated(trainer: Any, dataset: Any) -> int | None:
    lengths = [_tokens_in(record) if isinstance(record, Mapping) else 0 for record in _records_of(dataset)]
    return _collated_tokens(trainer, dataset[lengths.index(max(lengths))]) if any(lengths) else None


def longest_sequence(trainer: Any) -> int | None:
    """Returns None for data that is streamed or holds no token ids. Reading a stream would use it up."""
    longest_tokens = None
    for dataset in _datasets_of(trainer):
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            return None
        generates = hasattr(trainer, "reward_funcs") and getattr(trainer.args, "max_completion_length", None)
        if (tokens := (_longest_generated if generates else _longest_collated)(trainer, dataset)) is None:
            return None
        longest_tokens = max(tokens, longest_tokens or 0)
    return longest_tokens
