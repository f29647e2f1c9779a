from tests.deployment.lab import deployment  # noqa: F401
