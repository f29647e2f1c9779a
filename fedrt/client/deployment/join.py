"""`fedrt client join`: creates a site's state directory and join request from an invitation."""

from pathlib import Path

from fedrt.client.config import SITE_FILE, SitePolicy, SiteSettings
from fedrt.client.data.listing import is_directory_or_archive
from fedrt.client.deployment.state import INVITATION_FILE, KEY_FILE, clear_approvals
from fedrt.shared.config.settings import format_toml
from fedrt.shared.daemon import create_private_directory, load_optional_record, lock_state_directory
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_not_found_error, write_atomically
from fedrt.shared.schema.invitation import Invitation, JoinRequest
from fedrt.shared.transport.tls import create_private_key, load_private_key, serialize_public_key

SETTINGS_TEMPLATE = """\
# This hospital's settings. No coordinator can read or change them.
{data}\
device = "auto"  # or cpu, cuda, cuda:1

[aliases]  # a study's name for a structure = this hospital's names
# LeftParotid = ["Parotid_L", "Lt parotid"]
{aliases}
# Rules for reading the export.
{dicom}
[networks]  # a study's name for a custom network = the function that builds it
# my-segresnet = "my_package.nets:build"

[policy]
min_patients = {policy.min_patients}  # the fewest patients in any released statistic
release_own_models = false  # whether a model trained or fine-tuned here alone may leave
accept_any_study = false  # true takes part without `fedrt client approve`
"""


def join_federation(
    state_directory: Path, invitation: Invitation, data_directory: Path | None
) -> JoinRequest:
    """Return the join request. A new invitation generates a new key; a repeated one does not."""
    settings_path = state_directory / SITE_FILE
    if data_directory and not is_directory_or_archive(data_directory):
        raise create_not_found_error(data_directory, "directory")
    if data_directory and state_directory.resolve().is_relative_to(data_directory.resolve()):
        raise FedrtError(
            f"The site's state directory, {state_directory}, is inside the data directory "
            f"{data_directory}, which fedrt only reads.",
            code="output-inside-data",
            hint="Correct --data, or choose another --folder.",
        )
    if not (data_directory or settings_path.exists()):
        raise FedrtError(
            "A new site needs a data directory.",
            code="missing-data-directory",
            hint="Give the directory of its scans with --data.",
        )
    if (
        data_directory
        and settings_path.exists()
        and not _is_same_directory(SiteSettings.from_toml_file(settings_path).data, data_directory)
    ):
        raise FedrtError(
            f"{settings_path} sets `data` to another directory.",
            code="data-directory-conflict",
            hint="Edit it, or omit --data.",
        )
    create_private_directory(state_directory)
    with lock_state_directory(
        state_directory,
        error_message=f"The site of {state_directory} is running.",
        hint="Stop it first.",
    ):
        if data_directory and not settings_path.exists():
            write_atomically(settings_path, _render_initial_settings(data_directory))
        _accept_invitation(state_directory, invitation)
        public_key = load_private_key(state_directory / KEY_FILE).public_key()
    return JoinRequest(
        site=invitation.site, token=invitation.token, public_key=serialize_public_key(public_key)
    )


def _is_same_directory(configured_directory: Path | None, data_directory: Path) -> bool:
    return (
        configured_directory is not None
        and configured_directory.resolve() == data_directory.resolve()
    )


def _render_initial_settings(data_directory: Path) -> str:
    """Render site.toml, with the aliases and DICOM rules of a site.toml in `data_directory`.

    Others may have write access there, so that file cannot relax the release policy.
    """
    data_settings = SiteSettings.from_data_path(data_directory)
    min_patients = max(data_settings.policy.min_patients, SitePolicy().min_patients)
    return SETTINGS_TEMPLATE.format(
        data=format_toml({"data": str(data_directory.resolve())}),
        aliases=format_toml(data_settings.aliases),
        dicom=format_toml(
            {"dicom": data_settings.dicom.model_dump(mode="json", exclude_defaults=True)}
        ),
        policy=SitePolicy(min_patients=min_patients),
    )


def _accept_invitation(state_directory: Path, invitation: Invitation) -> None:
    if previous_invitation := load_optional_record(Invitation, state_directory / INVITATION_FILE):
        if previous_invitation == invitation:
            return
        if previous_invitation.site != invitation.site:
            raise FedrtError(
                f"{state_directory} belongs to the site {previous_invitation.site}.",
                code="site-name-conflict",
                hint="Choose another directory with --folder.",
            )
        if previous_invitation.coordinator != invitation.coordinator:
            clear_approvals(state_directory)  # they were given to another coordinator
    create_private_key(state_directory / KEY_FILE)
    invitation.save(state_directory / INVITATION_FILE)
