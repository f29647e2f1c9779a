import json
import re
import textwrap

from fedrt.client.config import SITE_FILE, SitePolicy, SiteSettings
from fedrt.client.dataset.cohort import MAX_LISTED_SCANS
from fedrt.client.deployment.approval import approve_study, format_approval_request
from fedrt.client.deployment.join import join_federation
from fedrt.client.deployment.state import (
    KEY_FILE,
    StudyApprovals,
    check_study_approval,
    find_pending_study,
)
from fedrt.server.deployment import site_registry
from fedrt.server.deployment.certificates import initialize_coordinator
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.schema.invitation import Invitation
from tests.errors import raises_code

MANIFEST = StudyManifest(study=Study(structures=["X"]), sites=("a", "b"))


def test_join_creates_safe_settings_and_a_stable_key(deployment):
    data_directory = deployment.base_directory / 'scans "2024" ü'
    state_directory = deployment.get_site_directory("a")
    data_directory.mkdir()
    invitation = site_registry.invite_site(deployment.server_directory, "a")
    request = join_federation(state_directory, invitation, data_directory)
    settings = SiteSettings.from_toml_file(state_directory / SITE_FILE)
    assert (settings.data, settings.policy.model_dump()) == (
        data_directory,
        SitePolicy().model_dump(),
    )
    assert "PRIVATE" not in request.model_dump_json()
    assert [
        path.stat().st_mode & 0o777 for path in (state_directory, state_directory / KEY_FILE)
    ] == [0o700, 0o600]
    assert join_federation(state_directory, invitation, None) == request


def test_conflicting_join_changes_no_file(deployment):
    deployment.join_site("a")
    state_directory = deployment.get_site_directory("a")
    invitation = site_registry.invite_site(deployment.server_directory, "b")
    original_contents = {path: path.read_bytes() for path in state_directory.iterdir()}
    for data_directory, code in [
        (None, "site-name-conflict"),
        (deployment.server_directory, "data-directory-conflict"),
    ]:
        with raises_code(code):
            join_federation(state_directory, invitation, data_directory)
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_state_directory_inside_the_data_directory_is_rejected(deployment):
    for state_directory in (deployment.data_directory, deployment.data_directory / "site"):
        with raises_code("output-inside-data"):
            join_federation(
                state_directory,
                site_registry.invite_site(deployment.server_directory, "a"),
                deployment.data_directory,
            )
    assert not [*deployment.data_directory.iterdir()]


def test_settings_in_the_data_directory_are_copied_unless_they_relax_the_policy(deployment):
    (deployment.data_directory / SITE_FILE).write_text(
        """
        aliases = { "Seminal vesicles" = ["Vescicole", "VS"] }
        dicom = { cbct = ["Linac 3"], roi_types = { Prostata = "CTV" } }
        networks = { mine = "os:getcwd" }
        policy = { min_patients = 9, accept_any_study = true, release_own_models = true }
        """
    )
    deployment.join_site("a")
    data_settings, site_settings = (
        SiteSettings.from_toml_file(directory / SITE_FILE)
        for directory in (deployment.data_directory, deployment.get_site_directory("a"))
    )
    assert (site_settings.aliases, site_settings.dicom.model_dump()) == (
        data_settings.aliases,
        data_settings.dicom.model_dump(),
    )
    assert (site_settings.networks, site_settings.policy.model_dump()) == (
        {},
        SitePolicy(min_patients=9).model_dump(),
    )


def test_invitation_survives_reencoding_and_is_rejected_if_altered(deployment):
    invitation = site_registry.invite_site(deployment.server_directory, "süd")
    path = deployment.base_directory / "received"
    text = invitation.model_dump_json(indent=1)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
        assert Invitation.from_file(path).fingerprint == invitation.fingerprint
    newer_format_text = text.replace('"format": 1', '"format": 2', 1)
    invalid_pems = ("", "ü", deployment.coordinator.authority.replace("MII", "MI"))
    for invalid_text in (
        *(
            text[:-20],
            textwrap.fill(text),
            textwrap.indent(text, "> "),
            newer_format_text,
            "[" * 100_000,
        ),
        *(
            re.sub('"-----BEGIN.*', lambda _, pem=pem: json.dumps(pem), text)
            for pem in invalid_pems
        ),
    ):
        path.write_bytes(invalid_text.encode())
        with raises_code("invalid-enrollment-file"):
            Invitation.from_file(path)
    deployment.join_site("a").save(path)
    with raises_code("wrong-enrollment-file", match="client join.*server invite"):
        Invitation.from_file(path)


def test_enrollment_file_is_migrated_when_read(deployment, monkeypatch):
    invitation = site_registry.invite_site(deployment.server_directory, "a")
    old_fields = invitation.model_dump(mode="json") | {"format": 0, "site": "A"}
    path = deployment.base_directory / "old.invitation"
    path.write_text(json.dumps(old_fields))
    migrations = {0: lambda fields: fields | {"site": fields["site"].lower()}}
    monkeypatch.setattr(Invitation, "migrations", migrations)
    assert Invitation.from_file(path) == invitation


def test_approval_request_explains_excluded_scans(deployment):
    deployment.join_site("a")
    for index in range(MAX_LISTED_SCANS + 2):
        (deployment.data_directory / f"p{index}").mkdir()
        (deployment.data_directory / f"p{index}/ct.nii.gz").touch()
    text = format_approval_request(deployment.get_site_directory("a"), MANIFEST)
    assert re.search(r"Excluded: patient p0.*ct.nii.gz", text)
    assert "and 2 more" in text


def test_approval_request_lists_the_initial_weights_of_a_custom_network(deployment):
    deployment.join_site("a")
    (deployment.data_directory / "ct.nii.gz").touch()
    custom_manifest = StudyManifest(
        study=Study(structures=["X"], plan={"network": "mine"}), sites=("a", "b")
    )
    assert [
        "initial weights" in format_approval_request(deployment.get_site_directory("a"), manifest)
        for manifest in (custom_manifest, MANIFEST)
    ] == [True, False]


def test_approval_is_bound_to_the_manifest_site_name_and_coordinator(deployment):
    deployment.join_site("a")
    state_directory = deployment.get_site_directory("a")
    assert not check_study_approval(state_directory, False, MANIFEST, "a")
    approve_study(state_directory, find_pending_study(state_directory))
    assert check_study_approval(state_directory, False, MANIFEST, "a")
    assert not find_pending_study(state_directory)
    assert not check_study_approval(state_directory, True, MANIFEST, "b")
    reseeded_study = MANIFEST.study.model_copy(update={"seed": 1})
    for change in ({"sites": ("a", "c")}, {"score_only": ("b",)}, {"study": reseeded_study}):
        assert not check_study_approval(
            state_directory, False, MANIFEST.model_copy(update=change), "a"
        )
        assert check_study_approval(state_directory, True, MANIFEST.model_copy(update=change), "a")
    initialize_coordinator(deployment.base_directory / "another", "localhost")
    join_federation(
        state_directory, site_registry.invite_site(deployment.base_directory / "another", "a"), None
    )
    assert StudyApprovals.from_directory(state_directory) == StudyApprovals()
