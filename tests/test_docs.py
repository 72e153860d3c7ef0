"""The Python examples of each page run, top to bottom, in a process and a folder of their own."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def script(text):
    """The Python blocks of a page, each on the lines that it has there."""
    lines = []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += textwrap.dedent(block[2]).splitlines()
    return "\n".join(lines)


PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {page.name: code for page in PAGES if (code := script(page.read_text("utf-8")))}


def test_only_python_blocks_are_taken_and_they_keep_their_lines():
    page = "text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert script(page).split("\n") == ["", "", "a = 1", *[""] * 6, "b = a"]


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_run(page, tmp_path):
    path = tmp_path / f"{page}.py"
    path.write_text(SCRIPTS[page], "utf-8")
    result = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
