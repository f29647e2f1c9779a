"""site.toml: a site's local settings, which the coordinator cannot change."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from fedrt.client.data.dicom.config import DicomConfig
from fedrt.shared.config.settings import (
    STRING_TO_LIST_VALIDATOR,
    SettingsTable,
    normalize_name,
    normalize_structure_name,
)
from fedrt.shared.config.study import BUILT_IN_NETWORKS, validate_network_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_not_found_error

SITE_FILE = "site.toml"


def _validate_device_name(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(
            f"{device!r} is not a device. Use auto, cpu, cuda, or cuda:1 for another GPU."
        )
    return device


def _validate_patient_pattern(pattern: str) -> str:
    try:
        group_count = re.compile(pattern).groups
    except (re.PatternError, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}.") from None
    if group_count != 1:
        raise ValueError(
            f"{pattern!r:.80} has {group_count} groups; expected 1. Put the patient id in "
            "parentheses, as in '([^/]+)/'."
        )
    return pattern


def _validate_networks(networks: Mapping[str, Any]) -> dict[str, Any]:
    factories: dict[str, Any] = {}
    for text, factory in networks.items():
        if (name := validate_network_name(text)) in BUILT_IN_NETWORKS:
            raise ValueError(f"`{name}` is built in. Give the custom network another name.")
        if normalize_name(name) in map(normalize_name, factories):
            raise ValueError(f"`{name}` is listed twice. Keep one.")
        factory = factory.strip() if isinstance(factory, str) else factory
        if not (callable(factory) or re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", str(factory))):
            raise ValueError(
                f"{name}: {factory!r:.80} is not a function. Name an installed module, a colon and "
                'a function, as in "my_package.nets:build".'
            )
        factories[name] = factory
    return factories


StringTuple = Annotated[tuple[str, ...], STRING_TO_LIST_VALIDATOR]


class SitePolicy(SettingsTable):
    """Limits on what a site releases, and on what a study may request from it."""

    min_patients: int = Field(
        default=5,
        ge=1,
        description="The minimum number of patients behind any statistic that leaves the site.",
    )
    release_own_models: bool = Field(
        default=False,
        description="Whether a model trained or fine-tuned at this site alone may leave it.",
    )
    accept_any_study: bool = Field(
        default=False, description="Whether to take part in studies without `fedrt client approve`."
    )
    max_batch_voxels: int = Field(
        default=2**25,
        ge=1,
        description="The maximum number of voxels per batch that a study may request.",
    )
    max_parameters: int = Field(
        default=200_000_000,
        ge=1,
        description="The maximum number of network parameters that a study may request.",
    )


class SiteSettings(SettingsTable):
    data: Path | None = Field(
        default=None,
        description="The directory or zip archive of the scans, absolute or relative to this file.",
    )
    patient_pattern: Annotated[str, AfterValidator(_validate_patient_pattern)] | None = Field(
        default=None,
        description="A regular expression whose one group captures the patient id in the path of "
        "a NIfTI, NRRD or MHA image, relative to `data`; if unset, patients are inferred.",
    )
    device: Annotated[str, AfterValidator(_validate_device_name)] = Field(
        default="auto",
        description="`auto`, `cpu`, `cuda` or `cuda:N`; `auto` selects a GPU if there is one.",
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The number of CPU threads; if unset, one per available core.",
    )
    aliases: dict[str, StringTuple] = Field(
        default_factory=dict,
        description="This site's names for each structure, by the study's name.",
    )
    networks: Annotated[dict[str, Any], AfterValidator(_validate_networks)] = Field(
        default_factory=dict,
        description="The factory of each custom network, as `module:function`, by the study's "
        "name.",
    )
    policy: SitePolicy = SitePolicy()
    dicom: DicomConfig = DicomConfig()

    @classmethod
    def from_data_path(cls, data_path: Path, settings_path: Path | None = None) -> Self:
        """Read `settings_path`, else a site.toml in `data_path`, else use the defaults."""
        if not data_path.exists():
            raise create_not_found_error(data_path)
        if data_path.suffix.lower() == ".toml":
            settings = cls.from_toml_file(data_path)
            if not settings.data:
                raise FedrtError(
                    f"{data_path} has no `data` key.",
                    code="missing-data-directory",
                    hint='Add a line like data = "directory" at its top.',
                )
            return settings
        if not settings_path and data_path.is_dir():
            # `max` prefers the lower-case spelling.
            settings_path = max(
                (path for path in data_path.iterdir() if path.name.lower() == SITE_FILE),
                default=None,
            )
        return (cls.from_toml_file(settings_path) if settings_path else cls()).model_copy(
            update={"data": data_path}
        )

    def with_device(self, device: str | None, thread_count: int | None = None) -> Self:
        """Return a copy in which `device` and `thread_count`, if given, override the file."""
        table = {"device": device or self.device, "threads": thread_count or self.threads}
        overrides = self.from_dict(table, source_description="These options")
        return self.model_copy(update={"device": overrides.device, "threads": overrides.threads})

    def with_networks(self, networks: Mapping[str, Callable[..., object]]) -> Self:
        """Return a copy with `networks` added, replacing any of the same name."""
        overrides = self.from_dict(
            {"networks": networks}, source_description="These networks"
        ).networks
        return self.model_copy(update={"networks": self.networks | overrides})

    def get_local_structure_name(self, structure: str) -> str:
        """Return this site's first alias for `structure`, or `structure` itself."""
        alias_lists = (
            names
            for key, names in self.aliases.items()
            if normalize_structure_name(key) == normalize_structure_name(structure)
        )
        return next((name for names in alias_lists for name in names), structure)
