"""A worker's gRPC services, and the steps of a prefill call and of a decode call."""
