"""Real training over the real transport."""

import io
import json
import re
import subprocess
import sys
import zipfile

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedrt import __version__
from fedrt.client.deployment.agent import create_installed_app
from fedrt.client.deployment.approval import approve_study, format_approval_request
from fedrt.client.deployment.state import WORKER_LOG_FILE
from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.server.deployment.jobs import find_finished_results
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.schema import messages
from fedrt.shared.schema.serialization import parse_reply, serialize_message
from fedrt.shared.transport.fleet_server import _HeaderTimeoutProtocol
from fedrt.simulations import local_cluster
from fedrt.simulations.in_process import run_in_process
from fedrt.simulations.local_cluster import run_on_local_cluster
from tests.deployment.fixtures import RUN_ID, collect_replies, send_summary_request, wait_until
from tests.deployment.marked_sites import (
    PATIENT_DATA_MARKER,
    SITE_NAMES,
    make_tiny_manifest,
    write_marked_sites,
)

# Runs in the coordinator's process: blocks the imaging libraries, and records decrypted input.
CAPTURE_SCRIPT = """
import sys
if "server" in sys.argv:
    sys.modules.update(dict.fromkeys(["torch", "monai", "SimpleITK", "pydicom"]))
    from uvicorn.protocols.http.h11_impl import H11Protocol
    receive, wire = H11Protocol.data_received, open(sys.argv[-1] + "/wire", "ab", buffering=0)
    H11Protocol.data_received = lambda self, data: (wire.write(data), receive(self, data))
"""


@pytest.fixture(scope="module")
def site_settings(tmp_path_factory):
    return write_marked_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="module")
def deployed_run(site_settings, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("deployed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            local_cluster, "LAUNCHER_SCRIPT", CAPTURE_SCRIPT + local_cluster.LAUNCHER_SCRIPT
        )
        results = run_on_local_cluster(
            make_tiny_manifest(), site_settings, run_directory, lambda status: None
        )
    return local_cluster.LocalCluster(run_directory), results


def test_deployed_study_matches_its_simulation(deployed_run, site_settings, tmp_path):
    cluster, results = deployed_run
    assert results == run_in_process(make_tiny_manifest(), site_settings, tmp_path)
    assert results.summaries["north"].scores[0].moments.mean > 0.05
    for table in ("scores.csv", "comparisons.csv"):
        assert (cluster.cluster_directory / table).read_text() == (tmp_path / table).read_text()


def test_coordinator_receives_and_stores_no_patient_marker(deployed_run):
    cluster, _ = deployed_run
    files = {path for path in cluster.cluster_directory.rglob("*") if path.is_file()}
    site_files = {
        path for path in files if path.is_relative_to(cluster.cluster_directory / "sites")
    }
    marked_files = {
        path for path in files if PATIENT_DATA_MARKER.lower().encode() in path.read_bytes().lower()
    }
    assert b'"kind":"summarised"' in (cluster.server_directory / "wire").read_bytes()
    assert "cases.csv" in {path.name for path in marked_files}
    assert marked_files <= site_files


def test_each_site_stores_the_shared_and_local_models(deployed_run):
    cluster, _ = deployed_run
    for name in SITE_NAMES:
        (model_directory,) = cluster.get_site_directory(name).glob("runs/*/models")
        site_strategies = {
            TrainedModel.load(path).provenance.arm.split("/")[0]
            for path in model_directory.rglob("*.safetensors")
        }
        assert site_strategies == {"multi-site", "single-site", "fine-tune"}
    coordinator_strategies = {
        path.name for path in (cluster.cluster_directory / "models").iterdir() if path.is_dir()
    }
    assert coordinator_strategies == {"multi-site"}


def test_audit_log_lists_every_received_reply(deployed_run):
    cluster, _ = deployed_run
    received_bytes = (cluster.server_directory / "wire").read_bytes()
    listings = [
        cluster.run_command(
            "client", "audit", "--json", "--folder", cluster.get_site_directory(name)
        )
        for name in SITE_NAMES
    ]
    kinds = [json.loads(line)["reply"]["kind"] for text in listings for line in text.splitlines()]
    assert (kinds[0], kinds[-1]) == (
        "failed",
        "summarised",
    )  # the first request preceded the approval
    assert len(kinds) >= received_bytes.count(b"POST /v1/fleet/push-messages") >= 50


def test_finished_study_is_displayed_without_running_daemons(deployed_run):
    cluster, results = deployed_run
    command = [
        "run",
        cluster.server_directory / "study.toml",
        "--out",
        cluster.cluster_directory,
        "--folder",
        cluster.server_directory,
    ]
    assert "Mean Dice" in cluster.run_command(*command, "--phantoms")
    assert not find_finished_results(
        results.manifest, cluster.cluster_directory, dropped_sites=["North"]
    )
    assert not find_finished_results(make_tiny_manifest(rounds=4), cluster.cluster_directory)


def test_approval_request_lists_data_usage_and_disclosures(deployed_run):
    text = format_approval_request(
        deployed_run[0].get_site_directory("north"), make_tiny_manifest()
    )
    assert "5 of the 5 scans" in text
    assert re.search(r"Omitted: third-party.*north alone.*release_own_models", text)
    assert "ALONE" not in text


@pytest.mark.parametrize("side", ["server", "client"])
def test_status_command_imports_no_heavy_library(deployed_run, side):
    state_directory = (
        deployed_run[0].server_directory
        if side == "server"
        else deployed_run[0].get_site_directory("north")
    )
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "fedrt",
        side,
        "status",
        "--folder",
        state_directory,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert (process.returncode, "is not running" in process.stdout) == (1, True)
    assert "pydantic" in imported_modules
    assert not imported_modules & {"torch", "flwr", "numpy", "cryptography"}


def make_failing_app(state_directory):
    from fedrt.client.runtime.site import DirectoryDataSource

    def raise_with_marker(self, study):
        raise RuntimeError(f"cannot read {PATIENT_DATA_MARKER}")

    DirectoryDataSource.find_cases = raise_with_marker
    return create_installed_app(state_directory)


def test_site_replies_to_invalid_requests_with_error_codes_only(deployment, monkeypatch):
    """Cover an app bundle, an unapproved study, a wrong site name, and an exception's text."""
    received_bytes, receive = bytearray(), _HeaderTimeoutProtocol.data_received

    def record_and_receive(self, data):
        received_bytes.extend(data)
        receive(self, data)

    monkeypatch.setattr(_HeaderTimeoutProtocol, "data_received", record_and_receive)
    deployment.join_site("north")
    broker = deployment.start_fleet_server("north")
    state_directory, manifest = deployment.get_site_directory("north"), make_tiny_manifest()
    with zipfile.ZipFile(bundle := io.BytesIO(), "w") as archive:
        archive.writestr("pyproject.toml", '[tool.flwr.app.components]\nclientapp = "app:app"')
        archive.writestr("app.py", f"open({str(deployment.base_directory / 'ran')!r}, 'w')")
    bundle_content = RecordDict({"fab": ConfigRecord({"content": bundle.getvalue()})})

    def wait_for_error_code(message_id):
        return parse_reply(*wait_until(lambda: collect_replies(broker, message_id)))[0].code

    def send_enroll_request(site):
        request = messages.EnrollSite(run=RUN_ID, version=__version__, manifest=manifest, site=site)
        return send_summary_request(broker, "north", content=serialize_message(request))

    with deployment.run_site_agent("north", make_failing_app):
        assert (
            wait_for_error_code(
                broker.send_request(Message(bundle_content, broker.get_node_id("north"), "query"))
            )
            == "bad-request"
        )
        assert wait_for_error_code(send_enroll_request("north")) == "not-approved"
        assert wait_for_error_code(send_summary_request(broker, "north")) == "state-lost"
        approve_study(state_directory, manifest)
        wait_until(lambda: received_bytes.count(b"activate-node") == 2)
        assert wait_for_error_code(send_enroll_request(SITE_NAMES[1])) == "not-approved"
        assert wait_for_error_code(send_enroll_request("north")) == "internal"
    assert PATIENT_DATA_MARKER in (state_directory / WORKER_LOG_FILE).read_text()
    assert PATIENT_DATA_MARKER.encode() not in received_bytes
    assert b"get-fab" not in received_bytes
    assert not [*deployment.base_directory.rglob("ran"), *deployment.base_directory.rglob("app.py")]
    assert len(list(read_audit_log(state_directory / AUDIT_FILE))) == 5
