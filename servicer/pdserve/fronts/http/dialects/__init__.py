"""One module for each HTTP API, and what they share to peek at a body and to write a reply."""
