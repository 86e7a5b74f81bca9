"""Read the user's text and JSON Lines files. Every example reads them through `read_documents`."""

import codecs
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
FOLDER_SUFFIXES = (".txt", ".md", ".rst", ".jsonl", ".ndjson")

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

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
        documents += [document for document in map(_tidy, texts) if document]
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
    mark = next((mark for mark in MARKS if data.startswith(mark)), b"")
    data, encoding = data.removeprefix(mark), MARKS.get(mark, encoding)
    way_out = "Save the file as UTF-8" + (
        "." if mark else ", or set the encoding option (such as cp1252 or utf-16-le)."
    )
    try:
        text = _unix_lines(data.decode(encoding))
    except LookupError:
        raise TextError(f"{encoding!r} is not a text encoding. Use a name such as utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding)).count("\n") + 1
        raise TextError(f"{file}, line {line}: byte {data[error.start]:#04x} is not {encoding}. {way_out}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TextError(
            f"{file}, line {line}: a zero byte. This is not text, or it is UTF-16 with no byte-order mark. {way_out}"
        )
    # Files that were joined with `cat` have a mark at each seam. DOS ends a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _unix_lines(text: str) -> str:
    return re.sub("\r\r?\n|\r", "\n", text)


def _tidy(text: str) -> str:
    """Drop what an editor changes unseen: blank lines at the ends, spaces at line ends, the way accents are coded."""
    lines = unicodedata.normalize("NFC", _unix_lines(text)).split("\n")
    return "\n".join(line.rstrip(" \t") for line in lines).strip("\n")


def _record_texts(file: Path, text: str, field: str, render_chat: Callable[[Chat], str]) -> Iterator[str]:
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise TextError(
                f"{place}, column {error.colno}: not JSON ({error.msg}). Write one whole JSON object on each line, "
                "with no comments, no trailing commas and no array around them."
            ) from None
        document = _record_text(record, place, field, render_chat)
        if stray := re.search("[\0\ud800-\udfff]", document):
            raise TextError(f"{place}: {json.dumps(stray[0])} is padding or half a character, not text. Remove it.")
        yield document


def _record_text(record: object, place: str, field: str, render_chat: Callable[[Chat], str]) -> str:
    if not isinstance(record, dict):
        raise TextError(f'{place}: not a JSON object. Write each line as {{"{field}": "..."}}.')
    value = record.get(field if field in record else "messages")
    if isinstance(value, str):
        return value
    if _is_chat(value):
        assert isinstance(value, list)
        try:
            return render_chat(value)
        except Exception as error:  # A model's chat template can raise anything.
            raise TextError(
                f'{place}: the chat template failed on these messages ({error}). Mend them, or give plain "{field}".'
            ) from None
    if field not in record and "messages" not in record:
        raise TextError(
            f'{place}: no "{field}" or "messages" among the keys {list(record)}. Set the field option to the key that '
            "holds the text."
        )
    raise TextError(
        f"{place}: {json.dumps(value)[:60]} is neither a string nor a list of "
        '{"role": "...", "content": "..."} messages. Mend or remove the line.'
    )


def _is_chat(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(m, dict) and isinstance(m.get(key), str) for m in value for key in ("role", "content"))
    )
