"""Parse the manual, so that tests can run its code blocks verbatim."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = sorted(
    path.relative_to(REPOSITORY_ROOT).as_posix()
    for path in (*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md"))
)


@dataclass(frozen=True)
class FencedCodeBlock:
    language: str
    heading: str  # the nearest one above
    text: str


def parse_page_tokens(page):
    """Parse `page`, a path relative to the repository root such as `docs/join.md`."""
    return MarkdownIt().enable("table").parse((REPOSITORY_ROOT / page).read_text(encoding="utf-8"))


def list_code_blocks(page, language=None, *, under_heading=None):
    """List the fenced blocks of `page`, optionally filtered by language or heading."""
    blocks, heading, tokens = [], "", parse_page_tokens(page)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif (
            token.type == "fence"
            and language in (None, token.info)
            and under_heading in (None, heading)
        ):
            blocks.append(FencedCodeBlock(token.info, heading, token.content))
    return blocks


def list_shell_commands(page, *, under_heading=None):
    """List the commands in the `sh` blocks of `page`, each as its arguments."""
    text = "".join(
        block.text for block in list_code_blocks(page, "sh", under_heading=under_heading)
    )
    lines = text.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
