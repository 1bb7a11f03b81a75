"""Reads plain text or JSON Lines files, and packs them into batches of token ids."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from moe_compile.errors import MoECompileError

Document = str | list[dict[str, Any]]  # a text, or the messages of a chat

FORMATS = ("text", "jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_DEFAULT_FIELDS = ("text", "messages")


def read_documents(
    path: Path, file_format: str | None, fields: Sequence[str], encoding: str, max_characters: int
) -> Iterator[Document]:
    """Lazily yield a file's documents: each JSON Lines record, or the first `max_characters` of plain text."""
    try:
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            prefix = file.read(4096).lstrip()
            if "\0" in prefix:
                raise UnicodeError("it contains NUL characters")
            file.seek(0)
            if (file_format or _detect_format(path, prefix)) == "jsonl":
                records = _read_records(file, path, prefix.startswith("["))
                yield from filter(None, (_extract_document(record, fields, location) for location, record in records))
            elif fields:
                raise MoECompileError(f"--field needs JSON Lines, but {path} is read as plain text: add --format jsonl")
            elif text := file.read(max_characters).strip():
                yield text
    except UnicodeError as error:
        raise MoECompileError(
            f"{path} is not {encoding} text ({error}): decompress it, or pass its --encoding, such as utf-16 or cp1252"
        ) from error


def _detect_format(path: Path, prefix: str) -> str:
    if path.suffix.lower() in (".csv", ".tsv"):
        raise MoECompileError(f"{path} is a table: save its text column as JSON Lines, or pass --format text")
    return "jsonl" if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(prefix) else "text"


def _read_records(file: TextIO, path: Path, is_array: bool) -> Iterator[tuple[str, Any]]:
    """Yield each record's location, for error messages, and its value."""
    for line_number, text in enumerate([file.read()] if is_array else file, 1):
        if not text.strip():
            continue
        try:
            value = json.loads(text.rstrip(), strict=False)
        except json.JSONDecodeError as error:
            raise MoECompileError(
                f"{path}, line {line_number + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). "
                "Put one record on each line, or pass --format text"
            ) from error
        if is_array:
            yield from ((f"{path}, record {index}", record) for index, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line_number}", value


def _extract_document(record: Any, fields: Sequence[str], location: str) -> Document:
    if isinstance(record, str):
        return record.strip()
    if not isinstance(record, dict):
        raise MoECompileError(f"{location}: a record must be an object or a string, not {json.dumps(record)[:40]}")
    names = fields or [name for name in _DEFAULT_FIELDS if name in record][:1]
    if missing := [name for name in names or _DEFAULT_FIELDS if name not in record]:
        raise MoECompileError(
            f"{location} has no field {' or '.join(map(repr, missing))}: select the text field with --field; "
            f"the record has {', '.join(map(repr, record)) or 'none'}"
        )
    values = [record[name] for name in names if record[name] is not None]
    if all(isinstance(value, str) for value in values):
        return "\n".join(values).strip()
    if len(values) == 1 and isinstance(values[0], list) and all(map(_is_message, values[0])):
        return values[0]
    raise MoECompileError(
        f"{location}: {' and '.join(map(repr, names))} must hold text, or a list of messages with a role and content"
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= value.keys()


def pack_documents(
    documents: Iterable[Document], tokenizer: Any, batch_size: int, length: int, max_tokens: int
) -> list[list[list[int]]]:
    """Join `documents` with the EOS token, and split the first `max_tokens` ids into batches [batch_size, length].

    An incomplete last batch is dropped. If it is the only batch, it is returned with fewer or shorter sequences.
    """
    ids = list(itertools.islice(_tokenize_documents(documents, tokenizer), max_tokens))
    if len(ids) < 2:
        raise MoECompileError(f"--data contains {len(ids)} tokens, and at least 2 are required")
    return _split_into_chunks(_split_into_chunks(ids, length), batch_size)


def _split_into_chunks(items: list[Any], size: int) -> list[list[Any]]:
    """Split `items` into full chunks of `size`. Return `[items]` if there are fewer than `size`."""
    return [list(chunk) for chunk in itertools.batched(items, size) if len(chunk) == size] or [items]


def _tokenize_documents(documents: Iterable[Document], tokenizer: Any) -> Iterator[int]:
    separator: list[int] = []
    for document in documents:
        if isinstance(document, str):
            ids = tokenizer(document, verbose=False)["input_ids"]
        elif tokenizer.chat_template is None:
            raise MoECompileError("--data contains chat messages, but this tokenizer has no chat template")
        else:
            ids = tokenizer.apply_chat_template(document, return_dict=True)["input_ids"]
        yield from separator + ids
        eos_id = tokenizer.eos_token_id
        separator = [] if eos_id is None or ids[-1:] == [eos_id] else [eos_id]
