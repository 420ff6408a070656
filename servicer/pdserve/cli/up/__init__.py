"""`pdserve up`, which runs a router and both workers on one machine."""
