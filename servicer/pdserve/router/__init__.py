"""The thin router: which workers there are, which to choose, and a request's way through them."""
