"""The coordinator's TLS certificate: issued by a private CA, or supplied by the institution."""

import ipaddress
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedrt.server.deployment.site_registry import SiteRegistry
from fedrt.server.deployment.state import COORDINATOR_FILE, load_coordinator
from fedrt.shared.config.settings import MAX_SETTINGS_FILE_BYTES
from fedrt.shared.daemon import create_private_directory, lock_state_directory
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import validate_input_file, write_atomically
from fedrt.shared.schema.invitation import CoordinatorEndpoint
from fedrt.shared.transport.tls import (
    create_client_ssl_context,
    create_private_key,
    format_certificate_error,
    load_private_key,
)

DEFAULT_PORT = 8443
CA_VALIDITY = timedelta(days=20 * 365)
CERTIFICATE_VALIDITY = timedelta(days=2 * 365)
CERTIFICATE_FILE, KEY_FILE, CA_KEY_FILE = "server.pem", "server.key", "authority.key"
CA_KEY_USAGE = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class CustomCertificate:
    """PEM files from the institution."""

    chain_path: Path
    key_path: Path
    ca_path: Path | None  # None for a CA in the system's trust store


def initialize_coordinator(
    state_directory: Path,
    address: str,
    custom_certificate: CustomCertificate | None = None,
    *,
    allow_endpoint_change: bool = False,
) -> CoordinatorEndpoint:
    """Create a coordinator, or renew its certificate.

    A new address or CA disconnects invited sites, so it requires `allow_endpoint_change`.
    """
    coordinator = _parse_address(address)
    create_private_directory(state_directory)
    with lock_state_directory(
        state_directory, error_message="The coordinator is running.", hint="Stop it first."
    ):
        ca_certificate_pem = (
            custom_certificate.ca_path and _read_certificates(custom_certificate.ca_path)
            if custom_certificate
            else _load_or_create_ca_certificate(state_directory)
        )
        coordinator = coordinator.model_copy(update={"authority": ca_certificate_pem})
        if not allow_endpoint_change:
            _validate_endpoint_unchanged(state_directory, coordinator)
        if custom_certificate:
            _create_verified_ssl_context(
                custom_certificate.chain_path, custom_certificate.key_path, coordinator
            )
            write_atomically(
                state_directory / KEY_FILE, custom_certificate.key_path.read_bytes(), mode=0o600
            )
            write_atomically(
                state_directory / CERTIFICATE_FILE,
                custom_certificate.chain_path.read_bytes(),
                mode=0o600,
            )
        else:
            _issue_server_certificate(state_directory, coordinator.host)
        coordinator.save(state_directory / COORDINATOR_FILE)
    return coordinator


def _validate_endpoint_unchanged(state_directory: Path, coordinator: CoordinatorEndpoint) -> None:
    registry = SiteRegistry.from_directory(state_directory)
    if (registry.admitted or registry.invited) and (
        previous := load_coordinator(state_directory)
    ) != coordinator:
        invited_endpoint = previous.url if previous.url != coordinator.url else "another CA"
        raise FedrtError(
            f"The sites' invitations name {invited_endpoint}, so this would disconnect them.",
            code="endpoint-changed",
            hint="To renew, repeat the previous address and options. Or add --move, and invite "
            "each site again.",
        )


def create_server_ssl_context(state_directory: Path) -> ssl.SSLContext:
    return _create_verified_ssl_context(
        state_directory / CERTIFICATE_FILE,
        state_directory / KEY_FILE,
        load_coordinator(state_directory),
    )


def read_certificate_expiry(state_directory: Path) -> datetime:
    pem = (state_directory / CERTIFICATE_FILE).read_bytes()
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc


def _parse_address(address: str) -> CoordinatorEndpoint:
    address = address.strip()
    with suppress(ValueError):
        address = f"[{ipaddress.IPv6Address(address)}]"
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        host = (parts.hostname or "").rstrip(".").encode("idna").decode()
        if parts.path.strip("/") or parts.username or host in ("0.0.0.0", "::"):
            raise ValueError
        port = DEFAULT_PORT if parts.port is None else parts.port
        return CoordinatorEndpoint(host=host, port=port, authority=None)
    except ValueError:
        raise FedrtError(
            f"{address!r:.80} is not an address that sites can reach.",
            code="invalid-address",
            hint="Give this machine's host name or IP address, as in fl.example.org:8443.",
        ) from None


def _read_certificates(path: Path) -> str:
    """Read only the certificates: they go into invitations, and `path` may also hold a key."""
    validate_input_file(path, MAX_SETTINGS_FILE_BYTES, "a PEM file")
    try:
        return "".join(map(_to_pem, x509.load_pem_x509_certificates(path.read_bytes())))
    except ValueError:
        raise FedrtError(
            f"{path} contains no PEM certificate.",
            code="invalid-certificate",
            hint="Export it as PEM.",
        ) from None


def _create_verified_ssl_context(
    chain_path: Path, key_path: Path, coordinator: CoordinatorEndpoint
) -> ssl.SSLContext:
    """Create the server's context, and verify by an in-memory handshake that sites accept it."""
    for path in (chain_path, key_path):
        validate_input_file(path, MAX_SETTINGS_FILE_BYTES, "a PEM file")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(chain_path, key_path, password="")
    except OSError:
        raise FedrtError(
            f"{chain_path} and {key_path} are not a matching certificate and key.",
            code="certificate-key-mismatch",
            hint="Both must be PEM files, and the key must have no password.",
        ) from None
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = context.wrap_bio(to_server, to_client, server_side=True)
    client = create_client_ssl_context(coordinator.authority).wrap_bio(
        to_client, to_server, False, coordinator.host
    )
    try:
        for peer in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                peer.do_handshake()
    except ssl.SSLCertVerificationError as error:
        hint = "Give its CA certificate with --authority."
        raise FedrtError(
            format_certificate_error(error, coordinator.host, hint), code="certificate-rejected"
        ) from None
    return context


def _load_or_create_ca_certificate(state_directory: Path) -> str:
    """Return the certificate of the coordinator's private CA, creating the CA on first use."""
    ca_path = state_directory / "authority.pem"
    if not ca_path.exists():
        key = create_private_key(state_directory / CA_KEY_FILE)
        builder = _create_certificate_builder("fedrt authority", key, key, CA_VALIDITY)
        builder = builder.add_extension(
            x509.BasicConstraints(ca=True, path_length=0), critical=True
        )
        builder = builder.add_extension(CA_KEY_USAGE, critical=True)
        write_atomically(ca_path, _to_pem(builder.sign(key, hashes.SHA384())))
    return _read_certificates(ca_path)


def _issue_server_certificate(state_directory: Path, host: str) -> None:
    ca_key = load_private_key(state_directory / CA_KEY_FILE)
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    builder = _create_certificate_builder(
        "fedrt coordinator",
        create_private_key(state_directory / KEY_FILE),
        ca_key,
        CERTIFICATE_VALIDITY,
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([name]), critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    write_atomically(
        state_directory / CERTIFICATE_FILE, _to_pem(builder.sign(ca_key, hashes.SHA384()))
    )


def _create_certificate_builder(
    subject: str,
    key: EllipticCurvePrivateKey,
    signing_key: EllipticCurvePrivateKey,
    validity: timedelta,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    authority_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedrt authority")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + validity)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(authority_key_id, critical=False)
    )


def _to_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()
