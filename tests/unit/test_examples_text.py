"""Tests the examples' reader of text files, and the batches that are made from the text."""

import codecs
import json
import unicodedata
from types import SimpleNamespace

import pytest
import torch

from byte_data import ByteData
from text_files import TextError, read_documents
from token_data import Samples, TrainingBatches

TEXT = "Café, Привет\n\n  你好 👩‍🔬"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RECORDS = "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in [{"text": TEXT}, {"messages": CHAT}])

SAVED = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines around": lambda text: f"\n \n{text}\n\n\t\n".encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "joined with cat": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


def write(folder, name, data):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("how", SAVED)
def test_files_read_alike_however_they_were_saved(tmp_path, how):
    assert read_documents(write(tmp_path, "a.txt", SAVED[how](TEXT))) == [TEXT]
    assert read_documents(write(tmp_path, "a.JSONL", SAVED[how](RECORDS))) == [TEXT, "user: Hi\nassistant: Hello"]


def test_options_name_the_field_and_the_encoding(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"body": "café"}'.encode("cp1252"))
    assert read_documents(path, field="body", encoding="cp1252") == ["café"]
    with pytest.raises(TextError, match="'latin-99' is not a text encoding"):
        read_documents(path, encoding="latin-99")


def test_a_byte_order_mark_overrides_the_encoding_option(tmp_path):
    for saved_as, option in [("utf-8-sig", "cp1252"), ("utf-16", "cp1252"), ("utf-16-le", "utf-16-le")]:
        assert read_documents(write(tmp_path, "a.txt", TEXT.encode(saved_as)), encoding=option) == [TEXT]


def test_a_line_separator_inside_a_record_does_not_end_it(tmp_path):
    assert read_documents(write(tmp_path, "a.jsonl", '{"text": "a\u2028b"}'.encode())) == ["a\u2028b"]


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    for name in ["b.txt", "a.md", "more/c.rst", "picture.png", "._b.txt", ".git/d.txt"]:
        write(tmp_path, name, name.encode())
    assert read_documents(tmp_path) == ["a.md", "b.txt", "more/c.rst"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b" \r\n\t\n", "holds no text"),
        ("a.txt", "one\r\ncafé".encode("cp1252"), "line 2: byte 0xe9 is not utf-8.*encoding option"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: a zero byte.*UTF-16"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: .* is not utf-16"),
        ("a.txt", codecs.BOM_UTF8 + b"one\n\xe9", r"line 2: byte 0xe9 is not utf-8\. Save the file as UTF-8\.$"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, column 10: not JSON"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1.*no array"),
        ("a.jsonl", b'["a"]', "line 1: not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"""line 1: no "text" or "messages" among the keys \['body'\]"""),
        ("a.jsonl", b'{"text": null}', "line 1: null is neither a string"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "line 1: .* is neither a string nor a list"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "line 1: .*ud83d.* half a character"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, data, message):
    path = write(tmp_path, name, data)
    with pytest.raises(TextError, match=message) as caught:
        read_documents(path)
    assert str(caught.value).startswith(str(path))


def test_missing_and_short_text_is_named(tmp_path):
    with pytest.raises(TextError, match=r"absent\.txt does not exist"):
        ByteData(str(tmp_path / "absent.txt"))
    with pytest.raises(TextError, match="holds no file that ends in"):
        ByteData(str(tmp_path))
    path = str(write(tmp_path, "short.txt", b"0123456789"))
    with pytest.raises(TextError, match=r"short\.txt is too short: it has 10 tokens, and sequence_length=5 needs 12"):
        ByteData(path, sequence_length=5)
    data = ByteData(path, sequence_length=4)
    assert [bytes(sample.tolist()) for sample in (*data.training, *data.validation)] == [b"01234", b"56789"]


def batches(rank, world_size, max_steps=5):
    trainer = SimpleNamespace(global_rank=rank, world_size=world_size, max_steps=max_steps, accumulate_grad_batches=1)
    return TrainingBatches(Samples(torch.arange(11), 1), batch_size=4 // world_size, trainer=trainer, seed=0)


def test_ranks_together_see_each_sample_once_per_epoch():
    steps = zip(batches(0, 2), batches(1, 2), strict=True)
    seen = [int(sample[0]) for step in steps for batch in step for sample in batch]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


def test_batches_resume_on_another_number_of_ranks():
    stopped, resumed = batches(0, 2), batches(0, 1)
    for _ in zip(range(3), stopped, strict=False):
        pass
    resumed.load_state_dict(stopped.state_dict())
    assert torch.equal(next(iter(resumed)), list(batches(0, 1))[3])


def test_a_run_without_max_steps_is_refused():
    with pytest.raises(ValueError, match="max_steps"):
        batches(0, 1, max_steps=-1)
