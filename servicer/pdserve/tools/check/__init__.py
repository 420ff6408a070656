"""`pdserve check`: whether each pair of workers answers as its decode worker does alone."""
