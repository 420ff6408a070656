"""Which workers there are, which of them can serve together, and the calls to them."""
