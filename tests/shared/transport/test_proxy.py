"""Proxy selection from environment variables. No test here opens a connection."""

import os
import ssl

import pytest

from fedrt.shared.transport.fleet_client import FleetClient, find_proxy_url
from tests.errors import raises_code

PROXY_URL = "http://proxy.test:3128"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("[::1]", "[::1]", True),
        ("::1", "[0:0::1]", True),
        ("[::1]:8443", "[::1]", True),
        ("[::1]:443", "[::1]", False),
        ("[::1]:8443", "[::1:8443]", False),
        ("fd00::/8", "[fd12::5]", True),
        ("[fd00::]/8", "[fd12::5]", True),
        ("fd00::/8,[::1]", "fl.example.test", False),
        ("fd00::/8", "192.0.2.7", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.7:8443", "192.0.2.7", True),
        ("192.0.2.0/30", "192.0.2.7", False),
        ("localhost, Example.TEST", "fl.example.test", True),
        ("example.test", "example.test", True),
        ("ample.test", "example.test", False),
        (".example.test", "fl.example.test", True),
        ("*.example.test", "fl.example.test", True),
        ("example.test:443", "example.test", False),
        ("https://example.test", "example.test", True),
        ("http://example.test", "example.test", False),
        ("localhost,*", "[::1]", True),
        ("<local>,[,:,a:b:c,,", "example.test", False),
    ],
)
def test_no_proxy_entry_selects_a_direct_connection(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", PROXY_URL)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert find_proxy_url(f"https://{host}:8443") == (None if is_direct else PROXY_URL)


def test_https_proxy_takes_precedence_over_all_proxy(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://unused.test")
    assert find_proxy_url("https://example.test") is None
    monkeypatch.setenv("ALL_PROXY", "fallback.test:80")
    assert find_proxy_url("https://example.test") == "http://fallback.test:80"
    monkeypatch.setenv("HTTPS_PROXY", PROXY_URL)
    assert find_proxy_url("https://example.test") == PROXY_URL


def test_unsupported_proxy_is_not_bypassed(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://proxy.test:1080")
    with raises_code("invalid-proxy"):
        FleetClient("https://example.test", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), None, print)
