"""Turns a choice's tokens into text, tool calls and logprobs, with any engine's detokenizer and parser."""
