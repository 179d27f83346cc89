"""Pure parsers for logs and pasted text."""
