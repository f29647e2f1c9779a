"""TOML settings files: parsing with key normalization, error messages, and writing."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, cast

import tomli_w
from pydantic import BeforeValidator, ValidationError, model_validator

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import expand_user, validate_input_file, write_atomically
from fedrt.shared.records import Record

MAX_SETTINGS_FILE_BYTES = 1 << 20
MAX_KEY_PARTS = 32  # tomllib's time and memory grow with the square of a dotted key's length

# Annotates a list that may be written as a single string.
STRING_TO_LIST_VALIDATOR = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value
)

_MINUS = "\N{MINUS SIGN}"  # stands for a hyphen that is an operator, not a separator
_STRUCTURE_OPERATORS = "~+^!&|=<>*" + _MINUS
_DASH_PATTERN = re.compile("[\u2010-\u2015\u2212]")
# A hyphen subtracts a target volume, as in `Lung-GTV`, unless it follows a bare side: `L-GTV`.
_SUBTRACTION_PATTERN = re.compile(
    r"(?<!^)(?<!^[lr])(?<!^[lr]t)(?<!^left)(?<!^right)-(?=[ _(]*+(?:i?[cg]|[ip])tv)"
)
_CROPPED_TARGET_PATTERN = re.compile(r"-(?=0\d$)")  # `PTV-03` ends 3 mm below the skin

_LONG_KEY_PATTERN = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){%d}""" % MAX_KEY_PARTS  # noqa: UP031
)
_MAX_REPORTED_ERRORS = 10  # per file
_EXPECTATIONS_BY_ERROR_TYPE = {  # the placeholders are keys of pydantic's error context
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "a list of {min_length} or more",
    "too_long": "a list of {max_length} or fewer",
    "string_too_short": "{min_length} or more characters",
    "string_too_long": "{max_length} or fewer characters",
    "finite_number": "a finite number",
    "tuple_type": "a list in square brackets",
    **dict.fromkeys(
        ("int_type", "int_parsing", "int_parsing_size", "int_from_float"), "an integer"
    ),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("string_type", "path_type"), 'text in "quotes"'),
    **dict.fromkeys(("dict_type", "model_type"), "a [table]"),
}
_BACKSLASH_HINT = (
    "In \"double quotes\" a backslash is an escape. Put a Windows path in 'single quotes'."
)
_SYNTAX_HINTS_BY_PATTERN = {  # the first pattern that matches the invalid line applies
    "[\u2018-\u201e\xab\xbb]": 'It has curly quotes. Type "straight quotes" instead.',
    r'"[^"]*\\': _BACKSLASH_HINT,
    "[\xa0\u2000-\u200b\u202f\ufeff]": "It has an invisible character. Type the line again.",
    r"^\w[^=\"']*([^ -~]| \w)[^=]*=": 'Put a name with accents or spaces in "quotes".',
    "": 'Write `name = value` once for each name, with text in "quotes", a point in decimals, '
    "and # before a comment.",
}


def normalize_name(name: str) -> str:
    """Remove letter case and separators, so that `Spinal_cord` equals `SpinalCord`."""
    composed = unicodedata.normalize("NFC", name)  # macOS stores decomposed accents
    return "".join(filter(str.isalnum, composed.casefold()))


def normalize_structure_name(name: str) -> str:
    """Like `normalize_name`, but keep the TG-263 operators: `Lung+GTV` is not `Lung-GTV`."""
    text = _DASH_PATTERN.sub("-", unicodedata.normalize("NFC", name).casefold())
    text = _CROPPED_TARGET_PATTERN.sub(_MINUS, text) if "tv" in text else text
    text = _SUBTRACTION_PATTERN.sub(_MINUS, text)
    key = "".join(char for char in text if char.isalnum() or char in _STRUCTURE_OPERATORS)
    # `Lung~_L` and `Lung_L~` are the same partial structure.
    return key.replace("~", "") + "~" if list_structure_operators(key) == ["~"] else key


def list_structure_operators(normalized_name: str) -> list[str]:
    return [char for char in normalized_name if not char.isalnum()]


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest of `valid_names`, or with all if none is close."""
    names_by_key = {normalize_name(valid_name): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(normalize_name(name), names_by_key, n=1)
    if matches:
        return f"Did you mean `{names_by_key[matches[0]]}`?"
    return f"Choose from: {', '.join(names_by_key.values())}."


def create_choice_validator(*choices: str) -> BeforeValidator:
    """Create a field annotation that accepts one of `choices`, compared by `normalize_name`."""
    names_by_key = {normalize_name(valid_name): valid_name for valid_name in choices}

    def validate_choice(value: object) -> str:
        if not isinstance(value, str) or normalize_name(value) not in names_by_key:
            raise ValueError(f"{value!r:.80} is unknown. {suggest_name(str(value), choices)}")
        return names_by_key[normalize_name(value)]

    return BeforeValidator(validate_choice, json_schema_input_type=cast(Any, Literal)[choices])


class SettingsTable(Record):
    """A table of a TOML file."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_input_keys(cls, table: Any) -> Any:
        return cls.normalize_keys(table)

    @classmethod
    def normalize_keys(cls, table: Any) -> Any:
        """Return `table` with each key replaced by the name of the matching field."""
        if not isinstance(table, dict):
            return table
        fields = {normalize_name(field): field for field in cls.model_fields}
        result = {}
        for key, value in table.items():
            field = fields.get(normalize_name(key)) or str(key)
            if field in result:
                raise ValueError(f"`{field}` is given twice. Keep one.")
            field_info = cls.model_fields.get(field)
            if isinstance(value, bool) and field_info and field_info.annotation in (int, float):
                raise ValueError(f"{field}: expected a number, got {str(value).lower()}.")
            result[field] = value
        return result

    @classmethod
    def from_toml_file(cls, path: Path) -> Self:
        """Load `path`, resolving top-level paths relative to the file's directory."""
        settings = cls.from_dict(_read_toml(path), source_description=str(path))
        paths = {
            name: _resolve_setting_path(name, str(value), path)
            for name, value in settings
            if isinstance(value, Path)
        }
        return settings.model_copy(update=paths)

    @classmethod
    def from_dict(cls, table: dict[str, Any], *, source_description: str) -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            errors = error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
            details = "\n".join(f"  {cls._format_validation_error(detail)}" for detail in errors)
            raise FedrtError(
                f"{source_description} cannot be used:\n{details}", code="invalid-settings"
            ) from None

    @classmethod
    def _format_validation_error(cls, error: Mapping[str, Any]) -> str:
        field = ".".join(part for part in error["loc"] if isinstance(part, str))[:200]
        match error["type"]:
            case "extra_forbidden":
                return f"{field}: no such setting. {cls._suggest_key(*map(str, error['loc']))}"
            case "missing":
                return f"{field}: a value is missing. Add it."
            case "value_error":
                return f"{field}: {error['ctx']['error']}".removeprefix(": ")
        context = {
            key: f"{value:,}".removesuffix(".0")
            for key, value in error.get("ctx", {}).items()
            if isinstance(value, int | float)
        }
        expected = _EXPECTATIONS_BY_ERROR_TYPE.get(error["type"], "another type of value")
        actual = context.get("actual_length") or f"{error['input']!r:.60}"
        return f"{field}: expected {expected.format_map(context)}, got {actual}."

    @classmethod
    def _suggest_key(cls, *key_parts: str) -> str:
        """Suggest a similar key from any table, or else list the keys of the key's table."""
        *table_names, key = key_parts
        table_type: Any = cls
        for name in table_names:
            table_type = table_type.model_fields[name].annotation
        locations = dict(cls._iter_key_locations("at the top of the file, above every [table]"))
        if matches := difflib.get_close_matches(key.casefold(), locations, n=1):
            return f"Did you mean `{matches[0]}`, {locations[matches[0]]}?"
        return suggest_name(key, table_type.model_fields)

    @classmethod
    def _iter_key_locations(cls, location: str) -> Iterator[tuple[str, str]]:
        for name, field in cls.model_fields.items():
            yield name, location
            if isinstance(field.annotation, type) and issubclass(field.annotation, SettingsTable):
                yield from field.annotation._iter_key_locations(f"under [{name}]")


def _read_toml(path: Path) -> dict[str, Any]:
    validate_input_file(path, MAX_SETTINGS_FILE_BYTES, "a settings file")
    nesting_error = FedrtError(
        f"{path} nests lists or tables too deeply.", code="nesting-too-deep", hint="Flatten them."
    )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if _LONG_KEY_PATTERN.search(text):
            raise nesting_error
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise FedrtError(
            f"{path} is not UTF-8 text.", code="invalid-encoding", hint="Save it as UTF-8."
        ) from None
    except RecursionError:
        raise nesting_error from None
    except ValueError as error:  # TOMLDecodeError, or an integer with thousands of digits
        position = re.search(r"line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(position[1]) - 1 if position else -1].strip(" \t")[:200]
        hint = next(
            hint for pattern, hint in _SYNTAX_HINTS_BY_PATTERN.items() if re.search(pattern, line)
        )
        raise FedrtError(
            f"{path} is not valid TOML: {error!s:.200}\n  {line}\n", code="invalid-toml", hint=hint
        ) from None


def _resolve_setting_path(key: str, raw_path: str, settings_path: Path) -> Path:
    if re.search(r"[\0-\x1f]", raw_path):  # "data\new" is valid TOML, and contains a newline
        raise FedrtError(
            f"{settings_path} cannot be used:\n  {key}: {raw_path!r:.200} has a control character.",
            code="invalid-path",
            hint=_BACKSLASH_HINT,
        )
    if re.match(r"[A-Za-z]:[\\/]|\\\\", raw_path) and os.name != "nt":
        raise FedrtError(
            f"{settings_path} cannot be used:\n"
            f"  {key}: {raw_path:.200} is on a Windows drive or share.",
            code="windows-path",
            hint="Use its mount point on this machine, such as /mnt/d/export.",
        )
    return settings_path.absolute().parent / expand_user(raw_path.replace("\\", "/"))


def write_settings(path: Path, settings: SettingsTable) -> None:
    """Write a TOML file that loads as `settings`."""
    write_atomically(path, format_toml(settings.model_dump(mode="json", exclude_none=True)))


def format_toml(table: Mapping[str, Any]) -> str:
    """Format `table` as TOML with each array on one line, so that `#` can comment out a key."""
    # tomli-w writes one array item per line. It escapes newlines in strings, so none matches here.
    text = tomli_w.dumps(table, indent=0)
    return text.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")
