"""What a worker needs of any engine: the protocols, their types, the text pipeline and hand-offs. Knows no gRPC."""
