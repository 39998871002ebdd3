"""What runs a contest: its declaration, the training loop, the record of runs, the tuner and the runner."""
