"""Stand-ins for an accelerator, which let tests and benchmarks run the GPU path on a machine without one.

They patch torch for the life of a process, so each use needs a process of its own. Importing this package
does not import torch, since `guard.load` must come first.
"""
