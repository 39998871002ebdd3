"""How a function of one leaf gets run: in shared loops, on shards, under `vmap` and under `grad`."""
