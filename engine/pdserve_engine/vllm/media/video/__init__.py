"""Reads videos: which frames a model takes of one, and the least work that decodes them."""
