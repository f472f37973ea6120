"""CPU kernels of our own, in C++. They are built on first use, and torch's operators stand in
without them."""
