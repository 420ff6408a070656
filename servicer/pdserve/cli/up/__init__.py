"""`pdserve up`, which runs a router and its workers on one machine."""
