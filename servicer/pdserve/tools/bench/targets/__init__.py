"""The endpoints that the load generator can call."""
