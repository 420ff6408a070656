"""What all engines share in reading a request's fields and in describing its reply."""
