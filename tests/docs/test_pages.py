"""Static checks of the manual: links, settings files and names."""

import re
import tomllib
from urllib.parse import unquote, urlsplit

import click
import pytest

from fedrt.client.config import SiteSettings
from fedrt.shared.config.study import Study
from tests.cli.command import COMMANDS, split_command_line
from tests.docs.pages import PAGE_PATHS, REPOSITORY_ROOT, list_code_blocks, parse_page_tokens

MANUAL_PAGES = [page for page in PAGE_PATHS if page != "CHANGELOG.md"]  # it may name removed items
DICOM_LABELS = ("fedrt automatic", "fedrt synthetic CT")  # not commands


def list_inline_tokens(page):
    return [child for token in parse_page_tokens(page) for child in token.children or ()]


def iter_links(page):
    """Yield the path and anchor of each link to a project file."""
    targets = (
        token.attrs.get("href") or token.attrs.get("src") for token in list_inline_tokens(page)
    )
    for url in map(urlsplit, filter(None, targets)):
        if not url.scheme:
            path = (
                (REPOSITORY_ROOT / page).parent / unquote(url.path)
                if url.path
                else REPOSITORY_ROOT / page
            )
            yield path.resolve(), unquote(url.fragment)


def list_anchors(page):
    """Derive anchors from headings, as GitHub does."""
    tokens = parse_page_tokens(page)
    headings = (
        tokens[index + 1].content
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_options(command):
    return {"--help", *(name for parameter in command.params for name in parameter.opts)}


def list_code_spans(page):
    return [token.content for token in list_inline_tokens(page) if token.type == "code_inline"]


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_every_link_and_anchor_resolves(page):
    for path, anchor in iter_links(page):
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


def test_the_readme_links_every_page():
    linked = {path for path, _ in iter_links("README.md")} | {
        (REPOSITORY_ROOT / "README.md").resolve()
    }
    assert [page for page in PAGE_PATHS if (REPOSITORY_ROOT / page).resolve() not in linked] == []


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_every_code_block_has_a_tested_language(page):
    assert "code_block" not in {token.type for token in parse_page_tokens(page)}
    for block in list_code_blocks(page):
        assert block.language in {"sh", "toml", "python", "text"}, block
        assert block.language != "text" or not re.search(r"^(\$ )?fedrt ", block.text, re.M), block


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(block.text, id=page)
        for page in PAGE_PATHS
        for block in list_code_blocks(page, "toml")
    ],
)
def test_a_toml_block_is_a_valid_study_or_site_file(text, tmp_path):
    table, path = tomllib.loads(text), tmp_path / "file.toml"
    settings_class = Study if table.keys() & Study.model_fields.keys() else SiteSettings
    is_excerpt = settings_class is Study and not table.keys() & {"structures", "task"}
    path.write_text('structures = ["Heart"]\n' * is_excerpt + text, "utf-8")
    assert settings_class.from_toml_file(path).model_fields_set >= table.keys()


@pytest.mark.parametrize("page", MANUAL_PAGES)
def test_commands_and_options_in_the_text_exist(page):
    all_options = {name for command in COMMANDS.values() for name in list_options(command)}
    for span in list_code_spans(page):
        if span.startswith("fedrt ") and span not in DICOM_LABELS:
            name, arguments = split_command_line(span.split())
            if isinstance(COMMANDS[name], click.Group) and arguments:
                assert arguments[0].isupper() or arguments[0].startswith("--"), span
            assert {word for word in arguments if word.startswith("--")} <= list_options(
                COMMANDS[name]
            ), span
        elif span.startswith("--") and page != "docs/performance.md":  # which has scripts' options
            assert span.split()[0] in all_options


def test_the_table_of_commands_is_complete():
    assert {name.split()[1] for name in COMMANDS if " " in name} <= set(
        list_code_spans("docs/commands.md")
    )


@pytest.mark.parametrize("page", MANUAL_PAGES)
def test_source_files_in_the_text_exist(page):
    sources = (
        r"(fedrt|cli|api|server|client|shared|strategies|simulations|tests|benchmarks|examples)"
    )
    for span in list_code_spans(page):
        for name in re.findall(rf"(?<!\S)({sources}/[a-z_/.-]*)(?!\S)", span):
            assert (REPOSITORY_ROOT / name[0]).exists() or (
                REPOSITORY_ROOT / "fedrt" / name[0]
            ).exists()
