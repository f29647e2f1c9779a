"""Resolves a study's network name to the factory that the site configures for it."""

import pkgutil
from collections.abc import Iterator

from fedrt.client.config import SiteSettings
from fedrt.client.networks.spec import NetworkFactory
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.settings import normalize_name, suggest_name
from fedrt.shared.config.study import Study
from fedrt.shared.errors import ErrorCode, SiteError


def find_network_factory(study: Study, settings: SiteSettings) -> NetworkFactory | None:
    """Return the factory of a custom network, or None for a built-in network.

    The import path comes from `settings`, never from `study`.
    """
    if not study.plan.has_custom_network:
        return None
    configured_factory = _get_configured_factory(study, settings)
    try:
        factory = (
            pkgutil.resolve_name(configured_factory)
            if isinstance(configured_factory, str)
            else configured_factory
        )
    except Exception as error:  # a module can raise anything
        raise SiteError(
            ErrorCode.NETWORK_MISSING,
            f"The network `{study.plan.network}` is listed as {configured_factory}, "
            f"which cannot be imported: {error!r}.",
            hint="Install it where fedrt is installed, or correct [networks] in site.toml.",
        ) from error
    if not callable(factory):
        raise SiteError(
            ErrorCode.NETWORK_MISSING,
            f"{configured_factory} is not callable.",
            hint="Under [networks] in site.toml, name a function that builds "
            f"`{study.plan.network}`.",
        )
    return factory


def iter_custom_network_lines(study: Study, settings: SiteSettings) -> Iterator[str]:
    """Describe the custom network for the operator who approves `study`."""
    try:
        if find_network_factory(study, settings):
            factory_name = _get_configured_factory(study, settings)
            yield f"The network `{study.plan.network}`, built by {factory_name}"
    except SiteError as error:
        yield f"THE STUDY CANNOT RUN HERE YET. {error}"


def _get_configured_factory(study: Study, settings: SiteSettings) -> str | NetworkFactory:
    name = study.plan.network
    # Entries from the Python API follow those of site.toml, and take precedence.
    for listed_name, configured_factory in reversed(settings.networks.items()):
        if normalize_name(listed_name) == normalize_name(name):
            return configured_factory
    known_names = [*settings.networks, *TRAITS_BY_TASK[study.task].networks]
    raise SiteError(
        ErrorCode.NETWORK_MISSING,
        f"The network `{name}` is neither built in nor listed here.",
        hint=f"{suggest_name(name, known_names)} For a custom network, add "
        f'{name.replace(" ", "-")} = "my_package.nets:build" under [networks] in site.toml, '
        "which `predict` and `evaluate` take as --site. "
        "From Python, pass its factory in `networks`.".lstrip(),
    )
