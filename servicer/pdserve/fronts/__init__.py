"""The ways in: gRPC, HTTP, and the server that joins them to a router."""
