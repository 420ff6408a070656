"""The APIs that callers use, over gRPC and HTTP, and the server that joins them to a router."""
