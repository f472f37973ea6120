"""CPU kernels of our own, built from C++ on first use. Without them, torch's operators stand in."""
