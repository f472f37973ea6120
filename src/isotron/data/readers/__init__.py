"""Reads text, tabular and pre-tokenized formats."""
