"""Generate docs/settings.md from the schemas: `python docs/generate_settings.py`."""

import json
from pathlib import Path

from fedrt.client.config import SiteSettings
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.study import Study

PAGE_PATH = Path(__file__).with_name("settings.md")
PAGE_TEMPLATE = """\
# Settings reference

Every setting of the study file and of `site.toml`. A dotted key belongs to a table:
`training.rounds` is `rounds` under `[training]`. Keys and choices ignore letter case and
separators. `docs/generate_settings.py` generates this page from the schemas.

## Study file

The first default is that of the task `segmentation` with the recipe `fast`. It also applies to
every task and recipe that is not listed after it. A `breast` default applies if a structure's
name contains that word. A value in the file overrides any default.

{study_table}

## `site.toml`

{site_table}
"""
TABLE_HEADER = (
    "| Setting | Type | Default | Range | Description |",
    "| --- | --- | --- | --- | --- |",
)
OPERATORS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def iter_settings(schema, definitions, prefix=""):
    """Yield the dotted key, type schema and description of each setting."""
    for name, field in schema["properties"].items():
        if "$ref" in field:
            table_schema = definitions[field["$ref"].rpartition("/")[2]]
            yield from iter_settings(table_schema, definitions, f"{prefix}{name}.")
        else:
            # An optional setting is a union with null, which TOML lacks.
            yield prefix + name, field.get("anyOf", [field])[0], field["description"]


def get_item_schema(schema):
    """Return the schema of a list's items or a table's values, if it has one."""
    item_schema = schema.get("items") or schema.get("additionalProperties")
    return item_schema if isinstance(item_schema, dict) else schema.get("prefixItems", [None])[0]


def format_type(schema):
    name = {"array": "list", "object": "table"}.get(schema["type"], schema["type"])
    if item_schema := get_item_schema(schema):
        return f"{name} of {format_type(item_schema)}"
    return "path" if schema.get("format") == "path" else name


def format_range(schema):
    bounds = [f"{operator} {schema[key]:,}" for key, operator in OPERATORS.items() if key in schema]
    parts = [", ".join([f"`{choice}`" for choice in schema.get("enum", ())] + bounds)]
    if "maxLength" in schema:
        parts.append(f"up to {schema['maxLength']} characters")
    if max_count := schema.get("maxItems"):
        min_count = schema.get("minItems", 0)
        parts.append(
            f"{max_count} items" if min_count == max_count else f"{min_count} to {max_count} items"
        )
    if item_schema := get_item_schema(schema):
        parts.append(format_range(item_schema))
    return "; ".join(filter(None, parts))


def format_value(settings, dotted_key):
    value = settings.model_dump(mode="json")
    for name in dotted_key.split("."):
        value = value[name]
    return "unset" if value is None else f"`{json.dumps(value)}`"


def format_defaults(dotted_key, base_settings, variants):
    """Format the default in `base_settings`, then each different default among `variants`."""
    if dotted_key in ("task", "recipe", "structures"):  # these select the variant
        return f"`{json.dumps(Study.model_fields[dotted_key].default)}`"
    base_value = format_value(base_settings, dotted_key)
    values = {label: format_value(settings, dotted_key) for label, settings in variants.items()}
    # An anatomy's variant inherits from its recipe, and any other variant from the base.
    overrides = [
        f"{label}: {value}"
        for label, value in values.items()
        if value != values.get(label.rpartition(", ")[0], base_value)
    ]
    return "<br>".join([base_value, *overrides])


def build_study_variants():
    """Return a study with only defaults for each task and recipe, by label."""
    variants = {}
    for task, traits in TRAITS_BY_TASK.items():
        for recipe_key in dict.fromkeys(["fast", *traits.recipes]):
            recipe, _, anatomy = recipe_key.partition("-")
            structures = [anatomy or "Heart"] if traits.has_structures else []
            label = ", ".join(filter(None, (task, recipe, anatomy)))
            variants[label] = Study(task=task, recipe=recipe, structures=structures)
    return variants


def render_table(base_settings, variants):
    schema = base_settings.model_json_schema()
    rows = [
        f"| `{key}` | {format_type(field)} | {format_defaults(key, base_settings, variants)} "
        f"| {format_range(field)} | {description} |"
        for key, field, description in iter_settings(schema, schema["$defs"])
    ]
    return "\n".join([*TABLE_HEADER, *rows])


def render_page():
    return PAGE_TEMPLATE.format(
        study_table=render_table(Study(structures=["Heart"]), build_study_variants()),
        site_table=render_table(SiteSettings(), {}),
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
