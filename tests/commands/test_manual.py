"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support.children import needs_emulator, run_on_gpu, write_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
END = "-- end of the example --"


@needs_emulator
def test_the_examples_print_what_the_manual_shows(tmp_path):
    page = (ROOT / "docs" / "usage.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page, re.S)
    assert len(examples) >= 5 and any("segments" in shown for _, shown in examples)
    source = f"""
        for code in {[code for code, _ in examples]!r}:
            exec(compile(code, "example.py", "exec"), globals())
            print({END!r})
    """
    run = run_on_gpu(write_script(tmp_path, source), "--machine=typical", cwd=tmp_path)
    assert run.stdout.split(END + "\n")[:-1] == [shown for _, shown in examples], run.stdout + run.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
