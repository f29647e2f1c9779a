from tests.deployment.fixtures import deployment  # noqa: F401
