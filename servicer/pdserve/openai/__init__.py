"""The OpenAI HTTP front, over the same flow as gRPC."""
