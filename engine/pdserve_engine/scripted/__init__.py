"""An engine with no model, for tests and for timing the data path."""
