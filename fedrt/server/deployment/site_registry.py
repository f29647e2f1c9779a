"""The registry of invited sites, admitted keys and revoked keys."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import Field

from fedrt.server.deployment.state import load_coordinator
from fedrt.shared.config.settings import normalize_name, suggest_name
from fedrt.shared.config.study import MAX_SITES, validate_name
from fedrt.shared.daemon import load_optional_record
from fedrt.shared.errors import FedrtError
from fedrt.shared.records import VersionedRecord
from fedrt.shared.schema.invitation import Invitation, JoinRequest
from fedrt.shared.transport.tls import is_public_key_pem

SITE_REGISTRY_FILE = "roster.json"


class SiteRegistry(VersionedRecord):
    invited: dict[str, str] = Field(default_factory=dict)  # name -> token
    admitted: dict[str, str] = Field(default_factory=dict)  # name -> public key
    revoked: dict[str, str] = Field(default_factory=dict)  # public key -> name

    @classmethod
    def from_directory(cls, state_directory: Path) -> SiteRegistry:
        return load_optional_record(cls, state_directory / SITE_REGISTRY_FILE) or cls()

    @property
    def site_names(self) -> list[str]:
        return sorted({*self.invited, *self.admitted, *self.revoked.values()})

    def get_rejection_reason(self, site: str) -> str | None:
        """Return why `site` cannot connect, as a phrase to follow its name; None if admitted."""
        if site in self.admitted:
            return None
        return "is invited, and not yet added" if site in self.invited else "is revoked"

    @property
    def site_names_by_key(self) -> dict[str, str]:
        return {key: name for name, key in self.admitted.items()}


def resolve_site_name(name: str, site_names: Iterable[str]) -> str:
    """Return the entry of `site_names` that equals `name` after normalization."""
    names_by_key = {normalize_name(site): site for site in site_names}
    if normalize_name(name) not in names_by_key:
        hint = (
            suggest_name(name, names_by_key.values())
            if names_by_key
            else "No site has been added yet."
        )
        raise FedrtError(f"There is no site {name!r:.80}.", code="unknown-site", hint=hint)
    return names_by_key[normalize_name(name)]


def invite_site(state_directory: Path, name: str) -> Invitation:
    """Create an invitation. An admitted site may be invited again, to rotate its key."""
    coordinator = load_coordinator(state_directory)
    try:
        name = validate_name(name)
    except ValueError as error:
        raise FedrtError(str(error), code="invalid-name") from None
    with _edit_registry(state_directory) as registry:
        name = next(
            (site for site in registry.site_names if normalize_name(site) == normalize_name(name)),
            name,
        )
        token = registry.invited.setdefault(name, secrets.token_hex(16))
    return Invitation(site=name, token=token, coordinator=coordinator)


def admit_site(state_directory: Path, request: JoinRequest) -> None:
    site, key = request.site, request.public_key
    with _edit_registry(state_directory) as registry:
        if registry.admitted.get(site) == key:
            return
        reinvite_hint = "Run `fedrt server invite`, and have the site join with that invitation."
        if not is_public_key_pem(key):
            raise FedrtError(
                "The request's `public_key` is corrupt.",
                code="invalid-public-key",
                hint="Ask for the file again.",
            )
        if key in registry.revoked:
            raise FedrtError(
                "This key is permanently revoked.", code="key-revoked", hint=reinvite_hint
            )
        if key in registry.site_names_by_key:
            raise FedrtError(
                f"This key belongs to {registry.site_names_by_key[key]}.",
                code="key-in-use",
                hint=reinvite_hint,
            )
        if registry.invited.get(site) != request.token:
            raise FedrtError(
                f"This request matches no open invitation to {site}.",
                code="no-open-invitation",
                hint=reinvite_hint,
            )
        if site in registry.admitted:
            registry.revoked[registry.admitted[site]] = site
        elif len(registry.admitted) >= MAX_SITES:
            raise FedrtError(
                f"A coordinator admits at most {MAX_SITES} sites.",
                code="too-many-sites",
                hint="Revoke a site first.",
            )
        del registry.invited[site]
        registry.admitted[site] = key


def revoke_site(state_directory: Path, name: str) -> str:
    """Revoke a site's key and open invitation, and return its registered name."""
    with _edit_registry(state_directory) as registry:
        site = resolve_site_name(name, registry.site_names)
        registry.invited.pop(site, None)
        if site in registry.admitted:
            registry.revoked[registry.admitted.pop(site)] = site
    return site


@contextmanager
def _edit_registry(state_directory: Path) -> Iterator[SiteRegistry]:
    load_coordinator(state_directory)
    with FileLock(state_directory / ".roster.lock"):
        registry = SiteRegistry.from_directory(state_directory)
        yield registry
        registry.save(state_directory / SITE_REGISTRY_FILE)
