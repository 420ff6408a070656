"""The router's metrics and its access log."""
