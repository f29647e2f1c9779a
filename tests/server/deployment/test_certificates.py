import ssl
import threading
from datetime import timedelta

import pytest

from fedrt.server.deployment import certificates
from fedrt.server.deployment.certificates import (
    CustomCertificate,
    create_server_ssl_context,
    initialize_coordinator,
)
from fedrt.shared.errors import FedrtError
from fedrt.shared.transport.fleet_client import FleetClient
from fedrt.shared.transport.tls import create_client_ssl_context
from tests.deployment.fixtures import wait_until
from tests.errors import raises_code


@pytest.mark.parametrize(
    ("address", "url"),
    [
        (" FL.Example.org. ", "https://fl.example.org:8443"),
        ("https://fl.example.org:443/", "https://fl.example.org:443"),
        ("zürich.example", "https://xn--zrich-kva.example:8443"),
        ("127.0.0.2:9000", "https://127.0.0.2:9000"),
        ("::1", "https://[::1]:8443"),
        ("[::1]:9000", "https://[::1]:9000"),
    ],
)
def test_typed_address_gets_a_certificate_that_sites_accept(tmp_path, address, url):
    assert initialize_coordinator(tmp_path, address).url == url
    create_server_ssl_context(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.key")} == {0o600}


@pytest.mark.parametrize(
    "address", ["", "0.0.0.0", "a b", "host:0", "host:x", "host/path", "u@host"]
)
def test_invalid_address_creates_no_coordinator(tmp_path, address):
    with raises_code("invalid-address"):
        initialize_coordinator(tmp_path / "server", address)
    assert not (tmp_path / "server").exists()


def test_renewal_keeps_the_ca(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "CERTIFICATE_VALIDITY", timedelta(hours=-1))
        endpoint = initialize_coordinator(tmp_path, "localhost")
    with raises_code("certificate-rejected", match="expired.*fedrt server init"):
        create_server_ssl_context(tmp_path)
    assert initialize_coordinator(tmp_path, "localhost") == endpoint
    create_server_ssl_context(tmp_path)


def test_renewal_with_another_endpoint_is_rejected_without_changes(deployment):
    deployment.join_site("a")
    issuer_directory = deployment.base_directory / "issued"
    initialize_coordinator(issuer_directory, "127.0.0.1")
    custom_certificate = CustomCertificate(
        issuer_directory / "server.pem",
        issuer_directory / "server.key",
        issuer_directory / "authority.pem",
    )
    original_contents = {
        path: path.read_bytes() for path in deployment.server_directory.glob("[!.]*")
    }
    for address, certificate in [
        ("127.0.0.1", None),
        (deployment.coordinator.url, custom_certificate),
    ]:
        with raises_code("endpoint-changed"):
            initialize_coordinator(deployment.server_directory, address, certificate)
    with deployment.run_coordinator(), raises_code("already-running"):
        initialize_coordinator(deployment.server_directory, deployment.coordinator.url)
    assert {path: path.read_bytes() for path in original_contents} == original_contents
    new_endpoint = initialize_coordinator(
        deployment.server_directory,
        deployment.coordinator.url,
        custom_certificate,
        allow_endpoint_change=True,
    )
    with raises_code("endpoint-changed", match="CA"):
        initialize_coordinator(deployment.server_directory, new_endpoint.url)


def test_custom_certificate_is_validated_and_its_keys_are_not_published(tmp_path):
    issuer_directory, state_directory = tmp_path / "issued", tmp_path / "server"
    ca_certificate_pem = initialize_coordinator(issuer_directory, "fl.example.org").authority
    chain, key, bundle = (
        issuer_directory / "server.pem",
        issuer_directory / "server.key",
        issuer_directory / "bundle.pem",
    )
    bundle.write_text((issuer_directory / "authority.key").read_text() + ca_certificate_pem)
    for address, custom_certificate, code, pattern in [
        (
            "other.example.org",
            CustomCertificate(chain, key, bundle),
            "certificate-rejected",
            "init other.example.org",
        ),
        (
            "fl.example.org",
            CustomCertificate(chain, key, None),
            "certificate-rejected",
            "--authority",
        ),
        ("fl.example.org", CustomCertificate(chain, key, key), "invalid-certificate", key.name),
        (
            "fl.example.org",
            CustomCertificate(chain, issuer_directory / "authority.key", bundle),
            "certificate-key-mismatch",
            "authority.key",
        ),
    ]:
        with raises_code(code, match=pattern):
            initialize_coordinator(state_directory, address, custom_certificate)
    assert (
        initialize_coordinator(
            state_directory, "fl.example.org", CustomCertificate(chain, key, bundle)
        ).authority
        == ca_certificate_pem
    )
    create_server_ssl_context(state_directory)


def test_verify_flags_do_not_depend_on_python_defaults(monkeypatch):
    flags, create_default_context = (
        create_client_ssl_context(None).verify_flags,
        ssl.create_default_context,
    )

    def create_strict_context(**options):
        context = create_default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    assert create_client_ssl_context(None).verify_flags == flags


@pytest.mark.parametrize("expected_text", ["expired", "init 127.0.0.1", "expected CA"])
def test_site_reports_the_cause_of_a_certificate_error(deployment, monkeypatch, expected_text):
    deployment.join_site("a")
    url, ssl_context = deployment.coordinator.url, deployment.ssl_context
    if expected_text == "expired":
        monkeypatch.setattr(certificates, "CERTIFICATE_VALIDITY", timedelta(hours=-1))
        monkeypatch.setattr(certificates, "create_client_ssl_context", create_unverified_context)
        initialize_coordinator(deployment.server_directory, url)
    elif expected_text == "init 127.0.0.1":
        initialize_coordinator(
            deployment.server_directory, "fl.example.org", allow_endpoint_change=True
        )
    else:
        ssl_context = create_client_ssl_context(
            initialize_coordinator(deployment.base_directory / "other", url).authority
        )
    deployment.start_fleet_server("a")
    client = FleetClient(
        url, ssl_context, deployment.load_site_key("a"), deployment.connection_errors.append
    )
    activation_thread = threading.Thread(
        target=pytest.raises, args=(FedrtError, client.activate_node)
    )
    activation_thread.start()
    wait_until(lambda: deployment.connection_errors)
    client.close()
    activation_thread.join()
    assert expected_text in deployment.connection_errors[0]


def create_unverified_context(ca_certificate_pem):
    """Skip verification, to simulate a certificate that expired after the coordinator started."""
    context = create_client_ssl_context(ca_certificate_pem)
    context.check_hostname, context.verify_mode = False, 0
    return context
