"""The engine seam: tokens in, tokens out, and the text pipeline above it. Knows no gRPC."""
