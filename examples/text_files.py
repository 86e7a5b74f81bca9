"""Reads the user's text and JSON Lines files. Every example reads them through `read_documents`."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
FOLDER_SUFFIXES = (".txt", ".md", ".rst", ".jsonl", ".ndjson")

Chat = list[dict[str, str]]


class TextError(ValueError):
    """The user's text can't be trained on. The message says where, why, and what to do."""


def plain_chat(messages: Chat) -> str:
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def read_documents(
    path: str | Path, *, field: str = "text", encoding: str = "utf-8", render_chat: Callable[[Chat], str] = plain_chat
) -> list[str]:
    """Return the documents of a file or folder: one per text file, or one per JSON record.

    A record holds its text under `field`, or a chat under "messages". `encoding` is for files with no byte-order mark.
    """
    path = Path(path).expanduser()
    documents = []
    for file in _files(path):
        text = _decode(file, encoding)
        texts = _record_texts(file, text, field, render_chat) if file.suffix.lower() in JSON_SUFFIXES else [text]
        documents += [document for document in map(_normalize, texts) if document]
    if not documents:
        raise TextError(f"{path} holds no text: it is empty, or only white space. Give a file or folder with text.")
    return documents


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise TextError(f"{path} does not exist (looked for {path.absolute()}). Give a text file or a folder of them.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in FOLDER_SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise TextError(f"{path} holds no file that ends in {', '.join(FOLDER_SUFFIXES)}. Name one file instead.")
    return files


def _decode(file: Path, encoding: str) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise TextError(f"{file} can't be read: {error.strerror}. Check its permissions.") from None
    advice = "Save the file as UTF-8, or set the encoding option (such as cp1252 or utf-16-le)."
    # These three results mean that the file has a byte-order mark. Any other is a guess, so the option applies.
    detected = json.detect_encoding(data)
    if has_mark := detected in ("utf-8-sig", "utf-16", "utf-32"):
        encoding, advice = detected, "Save the file as UTF-8."
    try:
        text = _unix_lines(data.decode(encoding))
    except LookupError:
        raise TextError(f"{encoding!r} is not a text encoding. Use a name such as utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        # The offset refers to `error.object`, which lacks the byte-order mark in the case of UTF-8.
        line = _unix_lines(error.object[: error.start].decode(encoding)).count("\n") + 1
        byte, name = error.object[error.start], error.encoding if has_mark else encoding
        raise TextError(f"{file}, line {line}: byte {byte:#04x} is not {name}. {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TextError(
            f"{file}, line {line}: a zero byte. This is not text, or it is UTF-16 with no byte-order mark. {advice}"
        )
    # Files that were joined with `cat` have a byte-order mark at the start of each part. DOS ends a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _unix_lines(text: str) -> str:
    return re.sub("\r\r?\n|\r", "\n", text)


def _normalize(text: str) -> str:
    """Remove differences that an editor does not show: outer blank lines, trailing spaces and the Unicode form."""
    lines = unicodedata.normalize("NFC", _unix_lines(text)).split("\n")
    return "\n".join(line.rstrip(" \t") for line in lines).strip("\n")


def _record_texts(file: Path, text: str, field: str, render_chat: Callable[[Chat], str]) -> Iterator[str]:
    # `splitlines` would also split at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        location = f"{file}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise TextError(
                f"{location}, column {error.colno}: not JSON ({error.msg}). Write one complete JSON object on "
                "each line, with no comments, no trailing commas and no array around them."
            ) from None
        document = _record_text(record, location, field, render_chat)
        if stray := re.search("[\0\ud800-\udfff]", document):
            raise TextError(f"{location}: {json.dumps(stray[0])} is padding or half a character, not text. Remove it.")
        yield document


def _record_text(record: object, location: str, field: str, render_chat: Callable[[Chat], str]) -> str:
    if not isinstance(record, dict):
        raise TextError(f'{location}: not a JSON object. Write each line as {{"{field}": "..."}}.')
    value = record.get(field if field in record else "messages")
    if isinstance(value, str):
        return value
    if _is_chat(value):
        assert isinstance(value, list)
        try:
            return render_chat(value)
        except Exception as error:  # A model's chat template can raise anything.
            raise TextError(
                f'{location}: the chat template failed on these messages ({error}). Fix them, or give plain "{field}".'
            ) from None
    if field not in record and "messages" not in record:
        raise TextError(
            f'{location}: no "{field}" or "messages" among the keys {list(record)}. Set the field option to the '
            "key that holds the text."
        )
    raise TextError(
        f"{location}: {json.dumps(value)[:60]} is neither a string nor a list of "
        '{"role": "...", "content": "..."} messages. Fix or remove the line.'
    )


def _is_chat(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(m, dict) and isinstance(m.get(key), str) for m in value for key in ("role", "content"))
    )
