"""Key files, and the TLS configuration that the coordinator and the sites share."""

import ssl
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import write_atomically

# OpenSSL's X509_V_ERR_ codes.
X509_ERR_CERT_NOT_YET_VALID = 9
X509_ERR_CERT_HAS_EXPIRED = 10
X509_ERR_HOSTNAME_MISMATCH = 62
X509_ERR_IP_ADDRESS_MISMATCH = 64


def create_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Generate a P-384 key, and write it to `path` with mode 0600."""
    key = ec.generate_private_key(ec.SECP384R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(path, pem, mode=0o600)
    return key


def load_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except FileNotFoundError, ValueError, TypeError:
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedrtError(
            f"{path} is missing or corrupt.", code="corrupt-file", hint="Restore it from a backup."
        )
    return key


def serialize_public_key(public_key: ec.EllipticCurvePublicKey) -> str:
    pem = public_key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return pem.decode()


def is_public_key_pem(text: str) -> bool:
    """Return whether `text` is in the form of `serialize_public_key`, which identifies sites."""
    try:
        key = serialization.load_pem_public_key(text.encode())
    except ValueError, UnsupportedAlgorithm:
        return False
    return isinstance(key, ec.EllipticCurvePublicKey) and serialize_public_key(key) == text


def create_client_ssl_context(ca_certificate_pem: str | None) -> ssl.SSLContext:
    """Create a context that trusts only `ca_certificate_pem`, or the system's CAs if it is None."""
    context = ssl.create_default_context(cadata=ca_certificate_pem)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Defaults vary by Python version, and a site must accept what the coordinator has validated.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def format_certificate_error(
    error: ssl.SSLCertVerificationError, host: str, untrusted_hint: str
) -> str:

    if error.verify_code == X509_ERR_CERT_HAS_EXPIRED:
        return (
            f"The certificate of {host} has expired, or this machine's clock is wrong. "
            "The coordinator renews it with `fedrt server init`."
        )
    if error.verify_code == X509_ERR_CERT_NOT_YET_VALID:
        return f"The certificate of {host} is not valid yet. Check this machine's clock."
    if error.verify_code in (X509_ERR_HOSTNAME_MISMATCH, X509_ERR_IP_ADDRESS_MISMATCH):
        return (
            f"The certificate is not valid for the host {host}. "
            f"The coordinator issues a new one with `fedrt server init {host}`."
        )
    return (
        f"The certificate of {host} is not from the expected CA ({error.verify_message}). "
        f"{untrusted_hint}"
    )
