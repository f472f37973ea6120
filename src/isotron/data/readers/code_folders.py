"""Tells a folder of source code, whose JSON and CSV files are only text, from a dataset with a script."""

import re

from isotron.config.sources import Source
from isotron.data.readers.columns import Selection
from isotron.data.readers.decoding import SUFFIXES, first_text
from isotron.data.readers.documents import records
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from isotron.errors import InputError

_CODE = re.compile(
    r"\.(py|[cm]?[jt]sx?|vue|svelte|html|s?css|[ch](pp)?|cc|cu|cs|java|kt|scala|go|rs|rb|php|swift|dart|lua|"
    r"pl|r|jl|hs|ml|exs?|clj|zig|sol|sql|sh|ps1)"
)
_MANIFESTS = re.compile(
    r"(package|composer|tsconfig|deno)\.json|(pyproject|Cargo)\.toml|setup\.py|go\.mod|pom\.xml|"
    r"build\.gradle(\.kts)?|CMakeLists\.txt|Gemfile|pubspec\.yaml|.*\.csproj"
)
_MOST_SETTINGS_BYTES = 2**16
_WRAPPED_RECORDS = re.compile(r"\{[^{\[]*\[\s*\{")
"""This matches the start of an object around a list of records, such as `{"data": [{`."""


def is_code_folder(files: list[File], source: Source) -> bool:
    """Return whether the files are a program's, with JSON or CSV files among them that hold no documents.

    A program has more code than data. Beside a manifest such as `package.json`, only records count as data.
    """
    names_columns = source.text_key or source.prompt_key or source.where or source.transform
    if names_columns or (source.format, source.shape) != ("auto", "auto"):
        return False
    suffixes = [(file, file.suffix) for file in files]
    tables = [file for file, suffix in suffixes if SUFFIXES.get(suffix) in ("json", "jsonl", "csv", "tsv")]
    code = sum(file.size for file, suffix in suffixes if _CODE.fullmatch(suffix))
    if not (tables and code):
        return False
    has_manifest = any(_MANIFESTS.fullmatch(file.path.name) for file in files)
    if code < sum(file.size for file in tables if not _is_settings(file, source, has_manifest)):
        return False
    return not all(_holds_documents(file, source) for file in tables)


def _is_settings(file: File, source: Source, has_manifest: bool) -> bool:
    if file.suffix != ".json" or not (has_manifest or file.size < _MOST_SETTINGS_BYTES):
        return False
    if _MANIFESTS.fullmatch(file.path.name):
        return True
    text = first_text(file, source).lstrip()
    return text.startswith("{") and not (_WRAPPED_RECORDS.match(text) or _first_record(file, source))


def _holds_documents(file: File, source: Source) -> bool:
    selection = _first_record(file, source)
    return bool(selection and not selection.shape)


def _first_record(file: File, source: Source) -> Selection | None:
    """Return the columns that the file's first record is read by, or None if it cannot be read."""
    selection = Selection(source, file)
    try:
        next(records(Part(file), Reading(source), selection), None)
    except InputError:
        return None
    return selection
