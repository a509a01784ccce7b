"""Small configs of families that are not built in. Each has something that the tracer must follow."""

from reference.runs import Json

_SIZES: Json = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 1000}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS: Json = _SIZES | {"num_attention_heads": 8, "num_key_value_heads": 2}

TRACED_FAMILIES: dict[str, Json] = {
    family: {"model_type": family} | config
    for family, config in {
        # It has convolutions between its layers of attention.
        "lfm2": _HEADS | {"num_hidden_layers": 3, "full_attn_idxs": [1]},
        # It has a window, and scales its logits.
        "cohere2": _HEADS | {"sliding_window": 96, "layer_types": ["sliding_attention", "full_attention"]},
        # It has a subclass of Linear, and calls SDPA by itself.
        "falcon": {
            key: value for key, value in _HEADS.items() if key not in ("intermediate_size", "num_key_value_heads")
        },
        # It has only eager attention, with masks of its own.
        "mpt": {"d_model": 256, "n_heads": 8, "n_layers": 2, "vocab_size": 1000},
        # Its experts are fused, and peft adapts them by their old names.
        "ernie4_5_moe": _HEADS | {"moe_intermediate_size": 128, "moe_num_experts": 6, "moe_k": 2},
        # It loops over the tokens.
        "jamba": _HEADS | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
        # It pads to whole chunks, and its layers share weights.
        "zamba2": _SIZES
        | {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"], "num_attention_heads": 8}
        | {"chunk_size": 64},
        # Its RoPE is in complex numbers.
        "llama4_text": _HEADS | {"head_dim": 32, "intermediate_size_mlp": 704, "moe_layers": []},
        # It makes some parameters on the CPU, whatever the default device is.
        "diffllama": _HEADS,
        # Its head is registered before the embedding that it is tied to, and its positions are a table.
        "camembert": _SIZES | {"num_attention_heads": 8, "is_decoder": True},
    }.items()
}
