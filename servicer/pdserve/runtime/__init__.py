"""Helpers for the Python process itself: its clock, its event loop's time, its garbage and its text."""
