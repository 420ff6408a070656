"""The HTTP front: its routes and middleware, and how a request is read and its reply sent."""
