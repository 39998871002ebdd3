"""What the CUDA kernels cost, from their machine code and with no card."""
