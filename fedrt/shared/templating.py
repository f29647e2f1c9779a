"""The Jinja configuration of every HTML page."""

from collections.abc import Callable, Mapping
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template


def load_template(
    path: Path, filters: Mapping[str, Callable[..., object]], **global_variables: object
) -> Template:
    """Load the template at `path`. It escapes all values and raises on an undefined name.

    It can include and import the templates of its directory, which also see `global_variables`.
    """
    environment = Environment(
        loader=FileSystemLoader(path.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    environment.globals.update(global_variables)
    return environment.get_template(path.name)
