"""The tokenizer, templates, grammars, parsers and tool formats."""
