"""How the built-in model is made: corpus, conversations, network, optimiser and export."""
