"""The functions that the manual's page on checkpoints defines, so that those are what is tested."""

import re
from pathlib import Path
from types import SimpleNamespace


def load_recipes():
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "\ndef " in block:
            exec(block, names)
    return SimpleNamespace(**names)
