"""Turns a request into a prompt, and tokens into text, with vLLM's own templates, tokenizers and parsers."""
