"""Train the tokenizer, and turn this installation's source files into streams of tokens. It needs no GPU."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from jgdn.text.vocabulary import WORDS
from scripts.demo import sources
from scripts.demo.conversations import conversations

END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|im_end|>"
SPECIAL_TOKENS = [END_OF_TEXT, "<|im_start|>", END_OF_TURN]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
VOCAB = 4096
TOKENIZER_FILES = 600
FILES_PER_BATCH = 100
CHAT_FRACTION = 0.1


@dataclass(frozen=True)
class Corpus:
    tokenizer: str  # tokenizer.json
    code: np.ndarray  # uint16[N]: documents, each closed by END_OF_TEXT
    chat: np.ndarray
    chat_starts: np.ndarray  # offsets into chat
    held_out: np.ndarray

    def batch(self, rng: np.random.Generator, rows: int, length: int) -> np.ndarray:
        """int32[rows, length]. Chat rows begin where a chat does, as a request would."""
        chats = max(1, round(rows * CHAT_FRACTION))
        code = rng.integers(len(self.code), size=rows - chats)[:, None] + np.arange(length)
        chat = rng.choice(self.chat_starts, chats)[:, None] + np.arange(length)
        return np.concatenate([self.code.take(code, mode="wrap"), self.chat.take(chat, mode="wrap")]).astype(np.int32)

    @classmethod
    def load(cls, path: Path) -> "Corpus":
        with np.load(path) as saved:
            return cls(str(saved["tokenizer"]), saved["code"], saved["chat"], saved["chat_starts"], saved["held_out"])


def build(vocab_size: int, tokens: int) -> Corpus:
    """Read files until they have given `tokens` tokens, or there are no more."""
    files = sources.training_files()
    code, chats = _documents(files[:TOKENIZER_FILES])
    tokenizer = _train_tokenizer([text[:16000] for text in code + chats], vocab_size)
    parts = []
    for start in range(0, len(files), FILES_PER_BATCH):
        parts.append([_encode(tokenizer, texts) for texts in _documents(files[start : start + FILES_PER_BATCH])])
        total = sum(len(stream) for part in parts for stream in part)
        print(f"{min(start + FILES_PER_BATCH, len(files))} of {len(files)} files, {total:,} tokens", flush=True)
        if total >= tokens:
            break
    code_stream, chat_stream = (np.concatenate(streams) for streams in zip(*parts, strict=True))
    starts = np.flatnonzero(chat_stream == tokenizer.token_to_id(END_OF_TEXT)) + 1
    held_out = _encode(tokenizer, list(sources.held_out_texts().values()))
    return Corpus(tokenizer.to_str(), code_stream, chat_stream, starts, held_out)


def _train_tokenizer(texts: list[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(SPECIAL_TOKENS) - len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    for added in SPECIAL_TOKENS + TAGS:  # or merges would be spent on their pieces
        texts = [text.replace(added, "") for text in texts]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return tokenizer


def _documents(paths: list[Path]) -> tuple[list[str], list[str]]:
    """The files' code, and the chats made from it."""
    code = [text for text in map(sources.read, paths) if text]
    chats = [chat for text in code for chat in conversations(text, random.Random(text[:1000]))]
    random.Random(0).shuffle(chats)  # neighbours from one file would give the answer away
    return code, [chat.encode(errors="replace").decode() for chat in chats]  # a docstring can spell a lone surrogate


def _encode(tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    encodings = tokenizer.encode_batch_fast([text + END_OF_TEXT for text in texts])
    return np.array([token for encoding in encodings for token in encoding.ids], np.uint16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, help="an .npz file")
    parser.add_argument("--tokens", type=int, default=24_000_000)
    args = parser.parse_args()
    np.savez_compressed(args.destination, **vars(build(VOCAB, args.tokens)))


if __name__ == "__main__":
    main()
