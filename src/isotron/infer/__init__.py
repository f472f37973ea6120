"""Inference with a trained model: loading, generation, chat and a generation benchmark."""
