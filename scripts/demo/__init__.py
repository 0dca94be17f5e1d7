"""How the built-in model is made: its corpus, conversations, optimiser and export."""
