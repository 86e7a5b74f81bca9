"""The README's code runs, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_yafsdp
from ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("*/*.md"))]
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_whole_script_trains_and_saves(tmp_path):
    (script,) = [code for code in code_of("README.md") if "__main__" in code]
    (tmp_path / "script.py").write_text(script)

    def work():
        torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0  # The ranks are forked.
        names = runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
        trained, loaded = names["trainer"].lightning_module, names["model"]
        torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
        return names["trainer"].global_step

    assert run_ranks(work) == [8, 8]


def test_the_fragments_choose_the_strategy():
    fragments = [code for code in code_of("README.md") if "__main__" not in code] + code_of("docs/options.md")[:1]
    assert len(fragments) == 3
    for code in fragments:
        names = {"L": L, "lightning_yafsdp": lightning_yafsdp}
        exec(code, names)
        assert isinstance(names["trainer"].strategy, lightning_yafsdp.YaFSDPStrategy)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_file_names_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], anchor
    folders = "tests|examples|engine|comm|plan|tensor|checkpoint|deferred_init|trainer"
    for name in re.findall(rf"(?<![\w/])(?:{folders})/[\w/*]+\.py", text):
        assert [*ROOT.glob(name), *(ROOT / "lightning_yafsdp").glob(name)], name
