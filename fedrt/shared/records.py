"""Base classes of serialized records, with format migrations and stable digests."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import write_atomically

type JsonObject = dict[str, Any]


class Record(BaseModel):
    """An immutable model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
        validate_by_name=True,
    )


def serialize_as(key: str) -> Any:
    """Annotate a field whose JSON `key` differs from its attribute name."""
    return Field(validation_alias=key, serialization_alias=key)


@dataclass(frozen=True, eq=False)
class AddedKey:
    """Annotates a field that an earlier release did not write.

    `legacy_value` is the JSON value that reproduces that release's behavior. Stored records without
    the key load with it, and `compute_digest` omits the key while it has that value. The default
    applies only to new records: `warmup: Annotated[int, AddedKey(legacy_value=0)] = 10`.
    """

    legacy_value: object


class VersionedRecord(Record):
    """A record stored on disk. Increment `format` when a key changes name or meaning."""

    # Entry N converts the parsed JSON of format N to format N + 1.
    migrations: ClassVar[Mapping[int, Callable[[JsonObject], JsonObject]]] = {}

    format: int = 1

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.from_json(path.read_bytes(), source_path=path)

    @classmethod
    def from_json(cls, text: str | bytes, *, source_path: Path) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] > cls.model_fields["format"].default:
                raise FedrtError(
                    f"{source_path} was written by a newer fedrt release.",
                    code="newer-format",
                    hint="Upgrade fedrt to open it.",
                )
            return cls.model_validate_json(json.dumps(cls.migrate_fields(fields)))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FedrtError(
                f"{source_path} is corrupt.", code="corrupt-file", hint="Restore it from a backup."
            ) from error

    @classmethod
    def migrate_fields(cls, fields: JsonObject) -> JsonObject:
        """Convert parsed JSON to the current format, and give missing keys their legacy values."""
        for version in range(fields["format"], cls.model_fields["format"].default):
            fields = cls.migrations[version](fields) | {"format": version + 1}
        for parent, key, legacy_value in _iter_added_keys(cls, fields):
            parent.setdefault(key, deepcopy(legacy_value))
        return fields


def compute_digest(*parts: object) -> str:
    """Return a SHA-256 of JSON values and records that is the same on every machine and release."""
    text = json.dumps(parts, sort_keys=True, default=_dump_without_legacy_values)
    return hashlib.sha256(text.encode()).hexdigest()


def _dump_without_legacy_values(record: object) -> JsonObject:
    if not isinstance(record, Record):
        raise TypeError(f"Expected a JSON value or a Record, got {type(record).__name__}.")
    fields = record.model_dump(mode="json")
    # Innermost first: an added table equals its legacy value only without its own added keys.
    for parent, key, legacy_value in reversed(list(_iter_added_keys(type(record), fields))):
        if parent[key] == legacy_value:
            del parent[key]
    return fields


def _iter_added_keys(annotation: Any, value: Any) -> Iterator[tuple[JsonObject, str, object]]:
    """Yield (parent, key, legacy value) for each `AddedKey` in JSON `value`, outermost first."""
    if not isinstance(value, dict | list):
        return
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, Record) and isinstance(value, dict):
        for name, field in annotation.model_fields.items():
            key = field.serialization_alias or name
            for marker in field.metadata:
                if isinstance(marker, AddedKey):
                    yield value, key, marker.legacy_value
            yield from _iter_added_keys(field.annotation, value.get(key))
    elif origin in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_added_keys(arguments[1 if origin is dict else 0], item)
    else:  # a union or `Annotated`
        for argument in arguments:
            yield from _iter_added_keys(argument, value)
