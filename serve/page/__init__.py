"""The chat page: its files, which the browser runs as they are, and the routes that serve it."""
