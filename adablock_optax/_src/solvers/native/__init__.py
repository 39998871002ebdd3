"""The native solvers: C++ and CUDA behind the XLA FFI."""
