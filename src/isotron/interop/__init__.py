"""Import and export of weights: runs, Hugging Face folders, PEFT and GGUF. Finding a model needs no torch."""
