"""The engine: its options, its start-up, the thread that steps it, its client, and the results that it returns."""
