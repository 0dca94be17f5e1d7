"""`jgdn train`: fine-tuning on a file of chats."""
