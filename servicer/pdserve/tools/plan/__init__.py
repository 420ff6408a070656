"""`pdserve plan`: real routers and real workers' admission, over modelled engines and on a virtual clock."""
