import pytest

from fedrt.shared.errors import FedrtError


def raises_code(code, match=None):
    """Expect a `FedrtError` with `code`. `match` is for a value that the message must quote."""
    return pytest.raises(FedrtError, match=match, check=lambda error: error.code == code)
