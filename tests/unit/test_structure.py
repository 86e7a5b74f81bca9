"""The rules for the package's source: the direction of imports, the place of private names, and docstrings."""

import ast
import re
from pathlib import Path

import pytest

import lightning_yafsdp

PACKAGE = Path(lightning_yafsdp.__file__).parent
ADAPTER = ["__init__", "pl", "fabric", "trainer"]
# Imports point down this list of modules and subpackages, never up, and only the adapter imports Lightning.
ORDER = [
    *ADAPTER,
    *("cli", "runtime", "deferred_init", "checkpoint", "engine", "options", "tensor", "comm", "plan"),
    "timeline",
    *("_torch_compat", "patches", "_compat"),
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    return [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0].removesuffix(".py") == part]


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_down(part):
    assert files_of(part)
    for file in files_of(part):
        for name in imports_of(file):
            package, _, rest = name.partition(".")
            assert part in ADAPTER or package not in ("lightning", "pytorch_lightning"), f"{file} imports {name}"
            assert part != "plan" or not name.startswith("torch.distributed"), f"{file} imports {name}"
            if package == "lightning_yafsdp":
                assert ORDER.index(rest.partition(".")[0]) >= ORDER.index(part), f"{file} imports {name}"


def test_the_order_covers_every_file():
    assert {file for part in ORDER for file in files_of(part)} == set(PACKAGE.rglob("*.py"))


def private_names_in(file):
    """Yield the private names that a file imports or reads of objects other than its own."""
    tree = ast.parse(file.read_text())
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and node.attr not in own:
            yield node.attr
    yield from (name for name in imports_of(file) if "._" in name and not name.startswith("lightning_yafsdp"))


def test_private_names_of_torch_and_lightning_are_in_one_module_each():
    standard_library = {"_exit", "_getframe", "_current_frames", "_replace", "_asdict"}
    transformers = {"_attn_implementation"}
    found = {name for file in PACKAGE.rglob("*.py") if "_compat" not in file.name for name in private_names_in(file)}
    strategy_base = {"_chosen_backend", "_convert_batch_norms", "_without_module", "_is_interrupted"}
    strategy_base |= {"_use_sync_control", "_as_checkpoint"}
    collectives_base = {"_rank", "_size"}
    assert found - standard_library - transformers - strategy_base - collectives_base == set()
    assert "_call_impl" in set(private_names_in(PACKAGE / "_torch_compat.py"))


def test_every_module_and_class_says_what_it_is_for():
    nodes = [(file, node) for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    documented = [(file, node) for file, node in nodes if isinstance(node, ast.Module | ast.ClassDef)]
    assert [(file.name, getattr(node, "name", "")) for file, node in documented if not ast.get_docstring(node)] == []


def test_every_note_that_is_cited_exists():
    texts = [file.read_text() for file in (*PACKAGE.rglob("*.py"), *PACKAGE.parent.glob("docs/*.md"))]
    defined = {title for text in texts for title in re.findall(r"^Note \[(.*)\]$", text, re.MULTILINE)}
    assert {title for text in texts for title in re.findall(r"Note \[(.*?)\]", text)} == defined
