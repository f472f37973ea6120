"""Turns files, URLs and datasets into each step's batch. Nothing here imports torch."""

from isotron.data.corpus import Corpus, open_corpus
from isotron.data.loader import Batch, Cursor, Loader
from isotron.data.tokenizer import Tokenizer

__all__ = ["Batch", "Corpus", "Cursor", "Loader", "Tokenizer", "open_corpus"]
