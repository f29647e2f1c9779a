from fedrt.server.deployment import site_registry
from fedrt.server.deployment.site_registry import SiteRegistry
from tests.errors import raises_code


def test_name_is_bound_to_the_key_that_answered_its_invitation(deployment):
    north, south = deployment.join_site("north"), deployment.join_site("south", admit=False)
    for invalid_request, code in [
        (south.model_copy(update={"site": "north"}), "no-open-invitation"),
        (south.model_copy(update={"site": "north", "token": north.token}), "no-open-invitation"),
        (south.model_copy(update={"site": "west"}), "no-open-invitation"),
        (south.model_copy(update={"public_key": north.public_key}), "key-in-use"),
        (south.model_copy(update={"public_key": south.public_key[:-9]}), "invalid-public-key"),
    ]:
        with raises_code(code):
            site_registry.admit_site(deployment.server_directory, invalid_request)
    site_registry.admit_site(deployment.server_directory, north)  # admission is idempotent
    assert SiteRegistry.from_directory(deployment.server_directory).admitted == {
        "north": north.public_key
    }


def test_revoked_key_stays_rejected_after_a_new_invitation(deployment):
    old_request = deployment.join_site("St Mary")
    assert site_registry.revoke_site(deployment.server_directory, "st_mary") == "St Mary"
    token = site_registry.invite_site(deployment.server_directory, " ST MARY ").token
    with raises_code("key-revoked"):
        site_registry.admit_site(
            deployment.server_directory, old_request.model_copy(update={"token": token})
        )
    new_request = deployment.join_site("St Mary")
    assert SiteRegistry.from_directory(deployment.server_directory).site_names_by_key == {
        new_request.public_key: "St Mary"
    }


def test_key_rotation_revokes_the_old_key(deployment):
    old_request, new_request = deployment.join_site("north"), deployment.join_site("north")
    registry = SiteRegistry.from_directory(deployment.server_directory)
    assert (registry.admitted, registry.revoked) == (
        {"north": new_request.public_key},
        {old_request.public_key: "north"},
    )


def test_revocation_cancels_an_open_invitation(deployment):
    request = deployment.join_site("north", admit=False)
    with raises_code("unknown-site", match="`north`"):
        site_registry.revoke_site(deployment.server_directory, "nort")
    site_registry.revoke_site(deployment.server_directory, "north")
    with raises_code("no-open-invitation"):
        site_registry.admit_site(deployment.server_directory, request)
