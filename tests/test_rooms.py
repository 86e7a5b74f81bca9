"""Imports point down the list of rooms, never up, and only the top room knows Lightning."""

import ast
from pathlib import Path

import pytest

import lightning_yafsdp

PACKAGE = Path(lightning_yafsdp.__file__).parent
ROOMS = ["top", "cli", "checkpoint", "engine", "tensor", "comm", "plan"]


def room_of(part):
    return part if part in ROOMS else "top"


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", ROOMS[1:])
def test_imports_follow_the_rooms(room):
    files = list((PACKAGE / room).rglob("*.py"))
    assert files
    for file in files:
        for name in imports_of(file):
            package, _, rest = name.partition(".")
            assert package not in ("lightning", "pytorch_lightning"), f"{file} imports {name}"
            assert room != "plan" or not name.startswith("torch.distributed"), f"{file} imports {name}"
            if package == "lightning_yafsdp":
                assert ROOMS.index(room_of(rest.partition(".")[0])) >= ROOMS.index(room), f"{file} imports {name}"


def test_every_folder_is_a_room():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS[1:])
