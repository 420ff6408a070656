"""The HTTP front, with one module for each dialect."""
