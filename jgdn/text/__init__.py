"""Text in and out: the tokenizer, the chat template, grammars, and the parts of a reply. No jax here."""
