from tests.deployment.lab import lab  # noqa: F401
