"""Reads the documents in a user's file, by its format."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quantpass.errors import ModelError

# The fields that hold a document in most data sets.
_TEXT_FIELDS = ("text", "content", "messages", "conversations", "prompt")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_SENTENCE = 3  # words: fewer make an id, a label or a date
_TITLE_LINES = 3

Chat = Callable[[list[dict[str, Any]]], str]


def read_documents(path: Path, fields: list[str], chat: Chat) -> list[str]:
    """A table or a list of records has a document in each, made of `fields`. Any other file is one document."""
    text = _decoded(path)
    if (records := _records(path, text, fields)) is None:
        if fields:
            raise ModelError(
                f"{path} is plain text, which has no fields. Drop --text-field, or give a .csv or .jsonl file."
            )
        return [text]
    return [_document(f"{place} of {path}", record, fields, chat) for place, record in records]


def _decoded(path: Path) -> str:
    try:
        data = path.read_bytes()
        # json's detector tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give --text the path of a text file.") from error
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from error


def _records(path: Path, text: str, fields: list[str]) -> Iterator[tuple[str, Any]] | None:
    """Each with its place in the file. JSON is known by its content too, since its files go by many names."""
    suffix, lines = path.suffix.lower(), [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in (".csv", ".tsv"):
        return _table(path, text, fields)
    if isinstance(whole := _parsed(text), list) and not all(map(_is_message, whole)):
        return ((f"Item {number}", item) for number, item in enumerate(whole, 1))
    if isinstance(whole, list | dict):
        return iter([("The content", whole)])
    if suffix in (".json", ".jsonl", ".ndjson") or (lines and isinstance(_parsed(lines[0][1]), dict)):
        is_whole = suffix == ".json" and lines and _parsed(lines[0][1]) is None  # and so has a mistake somewhere
        return (_json_record(path, *piece) for piece in ([(1, text)] if is_whole else lines))
    return None


def _json_record(path: Path, line: int, text: str) -> tuple[str, Any]:
    try:
        return f"Line {line}", json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise ModelError(f"Line {line} of {path} is not JSON ({cause}). Correct it.") from error


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _start_of_table(path: Path, lines: list[str], fields: list[str]) -> tuple[int, str]:
    """The line that names the columns, and the delimiter. Excel's `sep=` line and a title may come before it."""
    filled = [number for number, line in enumerate(lines) if line.strip(" \t,;")][: _TITLE_LINES + 2]
    stated = re.fullmatch(r'"?sep=([^"])"?[,;\t]*', lines[filled[0]].strip(" "), re.IGNORECASE) if filled else None
    choices = stated[1] if stated else "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    filled = filled[bool(stated) :] or [len(lines) - 1]
    for index, number in enumerate(filled):
        delimiter = max(choices, key=lines[number].count)
        *above, names = ([cell for cell in _cells(lines[at], delimiter) if cell] for at in filled[: index + 1])
        has_text = set(fields) <= set(names) if fields else any(name.lower() in _TEXT_FIELDS for name in names)
        if has_text and all(len(row) < max(len(names), 2) for row in above):
            return number, delimiter
    return filled[0], max(choices, key=lines[filled[0]].count)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:1000]], delimiter=delimiter, skipinitialspace=True), [])]


def _table(path: Path, text: str, fields: list[str]) -> Iterator[tuple[str, Any]]:
    start, delimiter = _start_of_table(path, lines := text.split("\n"), fields)
    text = "\n" * start + "\n".join(lines[start:])  # The lines keep their numbers.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header, *rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))] or [(0, [])]
    except csv.Error as error:
        raise ModelError(
            f"Line {reader.line_num} of {path} is not CSV ({error}). Correct it, or use JSON Lines."
        ) from error
    names = [name.strip() for name in header[1]]
    if names and not rows:
        raise ModelError(f"{path} has one row. The first row of a table must hold the names of its columns.")
    for number, row in rows:
        if any(row[len(names) :]) or len(set(filter(None, names))) < len(list(filter(None, names))):
            raise ModelError(
                f"Line {number} of {path} does not have one value for each column. Give the columns distinct names, "
                f"with no title above them, and put a text that holds {delimiter!r} in quotes."
            )
        yield f"Line {number}", dict.fromkeys(names, "") | dict(zip(names, row, strict=False))


def _text_field(place: str, record: dict[str, Any]) -> str:
    """The one field that holds the text. Taking one of several would drop the others."""
    usual = [name for name in record if name.lower() in _TEXT_FIELDS]
    filled = [name for name in record if (record[name] and name in usual) or _is_prose(record[name])]
    if not usual or len(filled) > 1 or not set(filled) <= set(usual):
        raise ModelError(
            f"{place} has the fields {', '.join(map(repr, list(record)[:12])) or 'none'}, and nothing tells which to "
            "read. Name each with --text-field. The first row of a table must hold the names of its columns."
        )
    return (filled or usual)[0]


def _is_prose(given: Any) -> bool:
    if isinstance(given, list | dict):
        return any(map(_is_prose, given.values() if isinstance(given, dict) else given))
    # Some scripts have no spaces between words.
    return isinstance(given, str) and (len(given.split()) >= _SENTENCE or (not given.isascii() and len(given) > 10))


def _document(place: str, record: Any, fields: list[str], chat: Chat) -> str:
    has = list(record) if isinstance(record, dict) else []
    for name in (name for name in fields if name not in has):
        raise ModelError(f"{place} has no field {name!r}: its fields are {has}. Correct it, or --text-field.")
    parts = []
    for given in (
        [record[name] for name in fields or [_text_field(place, record)]] if isinstance(record, dict) else [record]
    ):
        if isinstance(given, list) and given and all(map(_is_message, given)):
            given = chat(list(map(_message, given)))
        if not isinstance(given := "" if given is None else given, str):  # A table's empty cell is null in JSON.
            raise ModelError(f'{place} holds neither a text nor a chat. Write each record as {{"text": "..."}}.')
        parts.append(given)
    return "\n".join(parts)


def _is_message(given: Any) -> bool:
    return isinstance(given, dict) and ({"role", "content"} <= given.keys() or {"from", "value"} <= given.keys())


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """In the form that chat templates read. Of a list of parts, the texts are kept."""
    if "role" not in given:
        given = {"role": _SPEAKERS.get(str(given["from"]), given["from"]), "content": given["value"]}
    parts = given["content"] if isinstance(given["content"], list) else [given["content"] or ""]
    return given | {
        "content": "\n".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)
    }
