"""Fields of other servers that jgdn refuses by name on every route, since ignoring one would change the answer."""

from typing import Any

# Each with the values at which it does nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suffix", "functions", "audio", "web_search_options", "documents", "chat_template"), ()),
    **dict.fromkeys(("prompt_embeds", "logits_processors", "lora_path", "lora_request", "vllm_xargs"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "previous_input_messages"), ()),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf", "regex", "json_schema", "stop_regex", "structural_tag"), ()),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "top_a", "mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("watermarking", "return_weight_versions", "enable_response_messages"), (False,)),
    "function_call": ("none",),
    "modalities": (["text"],),
}
