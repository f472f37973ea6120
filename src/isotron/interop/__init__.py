"""Weights in and out: runs, Hugging Face folders and GGUF files. Finding a model needs no torch."""
