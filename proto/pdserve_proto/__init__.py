"""The pdserve.v1 contract: .proto files and their generated stubs."""
