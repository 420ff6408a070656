"""Decodes media files, runs the model's processor on them, and builds their identities."""
