"""The HTTP dialects. Each only translates: a request in, and the events of a reply out. Start with handler.py."""
