"""The two files that enroll a site: the coordinator's invitation, and the site's join request."""

import json
import ssl
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator

from fedrt.shared.config.settings import MAX_SETTINGS_FILE_BYTES
from fedrt.shared.config.study import DisplayName
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import validate_input_file
from fedrt.shared.records import VersionedRecord, compute_digest

Host = Annotated[str, Field(pattern=r"^[a-z0-9._:-]{1,253}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
InvitationToken = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # single-use, for one site name


class CoordinatorEndpoint(VersionedRecord):
    """The coordinator's address, and the CA certificate that authenticates it."""

    host: Host
    port: Port
    authority: str | None  # in PEM; None for a CA in the system's trust store

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"https://{host}:{self.port}"


class EnrollmentFile(VersionedRecord):
    """A file that administrators exchange out of band."""

    description: ClassVar[str]

    format: int = Field(default=1, le=1)
    site: DisplayName
    token: InvitationToken

    @property
    def fingerprint(self) -> str:
        """The first 128 bits of the digest, grouped for comparison by telephone."""
        return bytes.fromhex(compute_digest(self)[:32]).hex(" ", 2)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        validate_input_file(path, MAX_SETTINGS_FILE_BYTES, "an invitation or a request")
        try:
            fields = json.loads(path.read_bytes())
            file_type = JoinRequest if "public_key" in fields else Invitation
            record = file_type.model_validate(file_type.migrate_fields(fields))
        except ValueError, KeyError, TypeError, RecursionError:
            raise FedrtError(
                f"{path} is not {cls.description} in the format of this fedrt version.",
                code="invalid-enrollment-file",
                hint="Pasting into an email alters the text, "
                "so ask for the file again as an attachment.",
            ) from None
        if not isinstance(record, cls):
            raise FedrtError(
                f"{path} is {record.description}.",
                code="wrong-enrollment-file",
                hint=f"This command takes {cls.description}.",
            )
        return record


class Invitation(EnrollmentFile):
    description = "an invitation from `fedrt server invite`"

    coordinator: CoordinatorEndpoint

    @field_validator("coordinator")
    @classmethod
    def _validate_ca_certificate(cls, coordinator: CoordinatorEndpoint) -> CoordinatorEndpoint:
        if (pem := coordinator.authority) is not None:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
            except ssl.SSLError, TypeError:
                raise ValueError("`authority` is not a PEM certificate") from None
        return coordinator


class JoinRequest(EnrollmentFile):
    description = "a request from `fedrt client join`"

    public_key: str = Field(max_length=1024)  # in PEM
