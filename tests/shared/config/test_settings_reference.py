"""docs/settings.md is generated from the schemas."""

import re
import runpy
from pathlib import Path

import pytest

from fedrt.client.config import SiteSettings
from fedrt.shared.config.settings import SettingsTable
from fedrt.shared.config.study import Study

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def generated_page():
    return runpy.run_path(DOCS_DIRECTORY / "generate_settings.py")["render_page"]()


def iter_dotted_keys(settings, prefix=""):
    for name, value in settings:
        key = prefix + (type(settings).model_fields[name].serialization_alias or name)
        if isinstance(value, SettingsTable):
            yield from iter_dotted_keys(value, f"{key}.")
        else:
            yield key


def test_page_is_up_to_date(generated_page):
    page = (DOCS_DIRECTORY / "settings.md").read_text("utf-8")
    assert page == generated_page, "Run `python docs/generate_settings.py`."


def test_page_lists_every_setting_once(generated_page):
    expected = [*iter_dotted_keys(Study(structures=["Heart"])), *iter_dotted_keys(SiteSettings())]
    assert re.findall(r"(?m)^\| `([\w.]+)` \|", generated_page) == expected


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("folds", "| integer | `5` | ≥ 2, ≤ 20 |"),
        ("training.loss", "`dice-ce`, `jaccard`, `tversky`"),
        ("training.rounds", "cbct-to-ct, fast: `100`"),
        ("training.rounds", "segmentation, paper, breast: `400`"),
        ("strategies", "1 to 16 items"),
        ("plan.patch", "3 items; ≥ 1, ≤ 1,024"),
    ],
)
def test_row_shows_type_range_and_recipe_defaults(generated_page, key, expected):
    (row,) = (line for line in generated_page.splitlines() if line.startswith(f"| `{key}` |"))
    assert expected in row
