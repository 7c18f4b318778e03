"""The character transformer, its tokenizer and its files."""
