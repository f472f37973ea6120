"""The model's kernels, among which `ops` and `loss_ops` choose by device.

Those for the CPU are built from C++ on first use. Without them, torch's operators stand in.
"""
