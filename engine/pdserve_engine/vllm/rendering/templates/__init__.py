"""Stands between every dialect and the chat template, so that the prompt has all that a request holds."""
