"""`pdserve plan`: the router's scheduling code, run over simulated engines on a virtual clock."""
