"""A data module whose tokens are the bytes of the user's text, so it needs no tokenizer and no download."""

from pydoc_data.topics import topics

import torch

from text_files import read_documents
from token_data import TokenData


def python_reference() -> list[str]:
    """Return the paragraphs of Python's `help()` topics, without duplicates, which would leak into validation."""
    return list(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))


class ByteData(TokenData):
    """Text as a stream of UTF-8 bytes.

    Args:
        path: A text or JSON Lines file, or a folder of them. The default is Python's own reference text.
        sequence_length: Bytes in a sample.
        batch_size: Samples in each rank's batch.
        validation_share: The fraction of the text, taken from its end, that is held out for validation.
        field: The key that holds the text of a JSON record.
        encoding: The encoding of files that have no byte-order mark.
        seed: The seed for shuffling the samples.
    """

    def __init__(
        self,
        path: str | None = None,
        sequence_length: int = 128,
        batch_size: int = 4,
        validation_share: float = 0.05,
        field: str = "text",
        encoding: str = "utf-8",
        seed: int = 0,
    ) -> None:
        # Read here, not in `setup`, so that a bad file stops the run once, before the other ranks start.
        documents = python_reference() if path is None else read_documents(path, field=field, encoding=encoding)
        tokens = torch.frombuffer(bytearray("\n\n".join(documents), "utf-8"), dtype=torch.uint8)
        super().__init__(tokens, path or "Python's reference text", sequence_length, batch_size, validation_share, seed)
