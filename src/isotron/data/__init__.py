"""Turns files, URLs and datasets into each step's batch. Nothing here imports torch.

Three words recur. A source's tally counts what was skipped or changed while it was read, and becomes notices
(`readers/reading.py`). A part is a section of a file that can be read by itself. A piece is a document, or a
section of a long one, that is tokenized in one call.
"""

from isotron.data.corpus import Corpus, open_corpus
from isotron.data.loader import Batch, Cursor, Loader
from isotron.data.tokenizer import Tokenizer

__all__ = ["Batch", "Corpus", "Cursor", "Loader", "Tokenizer", "open_corpus"]
