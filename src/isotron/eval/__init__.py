"""Measures a model: held-out loss, generated answers and tasks."""
