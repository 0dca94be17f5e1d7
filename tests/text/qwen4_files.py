"""Text files in Qwen4's layout, with the built-in model's vocabulary."""

import base64
import json
from pathlib import Path

import tokenizers

from tests.text.demo import DEMO, SIZE, TOKENIZER

# After 256 ranks, these have the ids that the tiny checkpoints' configs name.
ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
ADDED += ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
ORDINARY = [id for id in range(SIZE) if id not in TOKENIZER.added.values()]  # the built-in model's ids, by rank

# A chat of questions in Qwen4's format.
TEMPLATE = (
    "<|im_start|>system\nReasoning effort is set to high.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
)


def write_text_files(folder: Path, ranks: int = len(ORDINARY)) -> Path:
    """The first `ranks` ordinary tokens, and then the added ones. Its Python leaves a file `ran` if it is run."""
    (folder / "tokenizer-compat").mkdir(parents=True)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    spelt = (base64.b64encode(TOKENIZER.token_bytes(id)).decode() for id in ORDINARY[:ranks])
    (folder / "qwen.tiktoken").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(spelt)))
    settings = {
        "tokenizer_class": "Qwen4Tokenizer",
        "auto_map": {"AutoTokenizer": ["encoding_qwen4.Qwen4Tokenizer", None]},
        "added_tokens_decoder": {id: {"content": tag, "special": True} for id, tag in enumerate(ADDED, ranks)},
        "eos_token": "<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer-compat" / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("encoding_qwen4.py", "tokenizer-compat/tokenization.py"):
        (folder / name).write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return folder


def library_tokenizer() -> tokenizers.Tokenizer:
    """The same ids from the merges that the built-in model's tokenizer was trained with. It applies NFC."""
    source = json.loads((DEMO / "tokenizer.json").read_text())
    source["model"]["vocab"] = {TOKENIZER.spelling(id): rank for rank, id in enumerate(ORDINARY)}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(source | {"added_tokens": []}))
    tokenizer.add_special_tokens(ADDED)
    return tokenizer
