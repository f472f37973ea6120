"""Distributed training: launching ranks, process groups, sharding, and one module for each parallel axis."""
