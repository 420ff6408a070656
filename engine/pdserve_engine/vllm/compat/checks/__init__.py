"""Checks what we use of vLLM against the installed release, before any weights are loaded."""
