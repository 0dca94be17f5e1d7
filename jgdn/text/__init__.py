"""Text in and out: the tokenizer, chat formats, grammars, and the parts of a reply. No jax here."""
