"""The examples fenced as `python` run, a page at a time. Those fenced as `py` need a checkpoint."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page",
    ["python.md", "residual.md", "speculation.md", "fla.md", "torch-compile.md", "distributed.md"],
)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
