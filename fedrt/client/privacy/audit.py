"""The site's append-only, hash-chained log of every outgoing reply."""

import hashlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedrt.shared.errors import FedrtError
from fedrt.shared.records import VersionedRecord
from fedrt.shared.schema.messages import Reply, Request

AUDIT_FILE = "audit.jsonl"


class AuditEntry(VersionedRecord):
    time: datetime
    previous: str  # SHA-256 of the previous line, so that edits are detectable
    request: dict[str, Any] | None  # None if it could not be parsed
    reply: dict[str, Any]  # exactly as sent
    weight_bytes: int
    weight_sha256: str | None


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._previous_hash: str | None = None

    def append_entry(self, request: Request | None, reply: Reply, weights: bytes | None) -> None:
        """Append an entry and sync it to disk. Send the reply only after this returns."""
        previous_hash, self._previous_hash = self._previous_hash or self._recover_last_hash(), None
        entry = AuditEntry(
            time=datetime.now(UTC),
            previous=previous_hash,
            request=request.model_dump(mode="json") if request else None,
            reply=reply.model_dump(mode="json"),
            weight_bytes=len(weights or b""),
            weight_sha256=_compute_sha256(weights) if weights else None,
        )
        line = entry.model_dump_json().encode() + b"\n"
        with self._path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._previous_hash = _compute_sha256(line)

    def _recover_last_hash(self) -> str:
        """Hash the last complete line. Truncate a partial one, whose reply was never sent."""
        last_line, complete_bytes = b"", 0
        with self._path.open("ab+") as file:
            file.seek(0)
            for line in file:
                if line.endswith(b"\n"):
                    last_line, complete_bytes = line, complete_bytes + len(line)
            if complete_bytes < file.tell():
                file.truncate(complete_bytes)
        return _compute_sha256(last_line)


def read_audit_log(path: Path) -> Iterator[AuditEntry]:
    """Yield the entries, oldest first. Raise `FedrtError` where the hash chain is broken."""
    if not path.exists():
        return
    last_line = b""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            entry = AuditEntry.from_json(line, source_path=path)
            if entry.previous != _compute_sha256(last_line):
                raise FedrtError(
                    f"{path} was edited before line {line_number}.",
                    code="audit-log-modified",
                    hint="Restore it from a backup.",
                )
            last_line = line
            yield entry


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
