"""gRPC servers and channels, addresses, and TLS."""
