"""Converts a SentencePiece `tokenizer.model` to a `tokenizer.json`, by having transformers read it."""

import functools
import json
import tempfile
from pathlib import Path

from isotron.config.hugging_face import CONFIG
from isotron.errors import InputError, needing_extra, reason_of, refuse_lfs_pointer

MODEL = "tokenizer.model"


class UnconvertedError(InputError):
    """A `tokenizer.model` cannot be read, or the packages that read it are missing."""


@functools.lru_cache(maxsize=2)
def converted(files: tuple[tuple[str, bytes], ...], origin: str) -> dict[str, bytes]:
    """Return the files that transformers saves for this tokenizer. `config.json` may decide its class."""
    given = dict(files)
    try:
        refuse_lfs_pointer(given[MODEL], f"{MODEL} of {origin}")
        with needing_extra("sentencepiece", f"Reading the {MODEL} of {origin}"):
            import google.protobuf  # noqa: F401
            import sentencepiece
            import transformers
    except InputError as error:
        raise UnconvertedError(str(error)) from None
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as saved:
        for name, content in files:
            Path(source, name).write_bytes(content)
        try:
            # transformers would take a damaged file for tiktoken's, and an empty one for an empty vocabulary.
            sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(given[MODEL])
            settings = json.loads(given.get("tokenizer_config.json", "{}"))
            has_class = CONFIG in given or "tokenizer_class" in settings
            reader = transformers.AutoTokenizer if has_class else transformers.PreTrainedTokenizerFast
            tokenizer = reader.from_pretrained(source, trust_remote_code=False, local_files_only=True)
            tokenizer.save_pretrained(saved)
            tokenizer.backend_tokenizer.save(str(Path(saved, "tokenizer.json")))
        except Exception as error:  # The libraries raise nothing narrower.
            raise UnconvertedError(
                f"The {MODEL} of {origin} cannot be read as a SentencePiece model: {reason_of(error)}. "
                "Name a tokenizer that has a tokenizer.json, with tokenizer.name or --tokenizer."
            ) from None
        return {path.name: path.read_bytes() for path in Path(saved).iterdir() if path.is_file()}
