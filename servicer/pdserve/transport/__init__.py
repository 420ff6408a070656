"""How processes connect: gRPC servers and channels, addresses, and TLS with files that may be replaced."""
