"""Jobs on a real coordinator, whose sites are stubs or offline."""

import errno
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flwr.app import Message

from fedrt.client.deployment.agent import run_agent
from fedrt.client.deployment.approval import approve_study
from fedrt.server.deployment.daemon import run_coordinator
from fedrt.server.deployment.jobs import stop_study, wait_for_job
from fedrt.server.deployment.state import SPOOL_DIRECTORY
from fedrt.server.deployment.status_text import format_server_status
from fedrt.server.state.run_store import RUN_FILE, RunRecord, RunStore
from fedrt.shared.config.settings import write_settings
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import ERROR_CODE_DESCRIPTIONS, ErrorCode
from fedrt.shared.schema.messages import DoneReply, ErrorReply
from fedrt.shared.schema.serialization import serialize_message
from fedrt.shared.transport.fleet_client import FleetClient, SessionResetError
from fedrt.simulations.local_cluster import LocalCluster
from tests.deployment.fixtures import find_free_port, wait_until
from tests.errors import raises_code

STUDY = Study(structures=["X"], strategies=["multi-site"], folds=2, training={"rounds": 10_000})


def count_completed_rounds(deployment):
    job_status = deployment.read_server_status().study
    return (
        sum(arm.rounds_done for arm in job_status.progress.arms)
        if job_status and job_status.progress
        else 0
    )


def get_awaited_sites(deployment):
    job_status = deployment.read_server_status().study
    return job_status and job_status.progress and job_status.progress.awaited


def test_invalid_jobs_are_rejected_without_affecting_the_running_job(deployment):
    run_directory = deployment.run_directory
    with raises_code("no-sites"):
        deployment.submit_study(STUDY, run_directory)
    deployment.join_site("a"), deployment.join_site("b")
    with raises_code("coordinator-not-running"):
        deployment.submit_study(STUDY, run_directory)
    with deployment.run_coordinator():
        job = deployment.submit_study(STUDY, run_directory, score_only=["B"])
        assert (job.manifest.sites, job.manifest.score_only) == (("a", "b"), ("b",))
        wait_until(lambda: get_awaited_sites(deployment) == ("a", "b"))
        for study, output_directory, options, code in [
            (
                Study(structures=["X"], strategies=["pooled"]),
                run_directory,
                {},
                "simulation-only-strategy",
            ),
            (STUDY, run_directory, {"sites": ["c"]}, "unknown-site"),
            (STUDY, run_directory, {"dropped_sites": ["a"]}, "too-few-sites"),
            (STUDY, deployment.base_directory / "other", {}, "coordinator-busy"),
            (STUDY.model_copy(update={"seed": 1}), run_directory, {}, "coordinator-busy"),
        ]:
            with raises_code(code):
                deployment.submit_study(study, output_directory, **options)
        deployment.join_site("newcomer")
        assert deployment.submit_study(STUDY, run_directory) == job
        assert (
            deployment.submit_study(STUDY, run_directory, sites=["b", "a"], score_only=["b"]) == job
        )
        assert "a is not connected" in format_server_status(
            deployment.coordinator, deployment.read_server_status()
        )
    assert not deployment.read_server_status().is_running


def test_study_waits_drops_a_site_and_survives_coordinator_restarts(deployment):
    deployment.join_site("a"), deployment.join_site("b")
    run_directory = deployment.run_directory
    with deployment.run_site_agent("a"):
        with deployment.run_coordinator():
            approve_study(
                deployment.get_site_directory("a"),
                deployment.submit_study(STUDY, run_directory).manifest,
            )
            wait_until(lambda: get_awaited_sites(deployment) == ("b",))
            assert count_completed_rounds(deployment) == 0
            deployment.submit_study(STUDY, run_directory, dropped_sites=["b"])
            wait_until(lambda: count_completed_rounds(deployment) > 2)
        worker_pid = (deployment.base_directory / "a/worker.pid").read_text()
        round_count_before = count_completed_rounds(deployment)
        with deployment.run_coordinator():
            wait_until(lambda: count_completed_rounds(deployment) > round_count_before + 10)
            assert (deployment.base_directory / "a/worker.pid").read_text() == worker_pid
        assert stop_study(run_directory)
        with deployment.run_coordinator():
            wait_until(lambda: deployment.read_server_status().study.state == "stopped")
            assert not stop_study(run_directory)
    assert RunRecord.load(run_directory / RUN_FILE).dropped == ("b",)


def test_site_status_clears_after_approval(deployment):
    deployment.join_site("a")
    with deployment.run_coordinator():
        deployment.submit_study(STUDY, deployment.run_directory)
        client = deployment.create_fleet_client("a")
        client.activate_node()
        error_reply = serialize_message(ErrorReply(code=ErrorCode.NOT_APPROVED))
        client.send_reply(Message(error_reply, reply_to=wait_until(client.receive_request)))
        wait_until(
            lambda: (
                deployment.read_server_status().sites[0].problem
                == ERROR_CODE_DESCRIPTIONS[ErrorCode.NOT_APPROVED]
            )
        )
        client.activate_node()  # as after an approval; enrollment may then take an hour
        wait_until(client.receive_request)
        wait_until(lambda: deployment.read_server_status().sites[0].problem is None, 10)


def test_out_of_memory_and_full_disk_are_reported_and_the_run_resumes(deployment, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def submit_approved_study():
        job = deployment.submit_study(STUDY, deployment.run_directory)
        approve_study(deployment.get_site_directory("a"), job.manifest)
        return job

    deployment.join_site("a")
    with deployment.run_coordinator(), deployment.run_site_agent("a"):
        (deployment.base_directory / "a/fail").write_text("out-of-memory")
        with raises_code(
            "study-failed", match=f"a {ERROR_CODE_DESCRIPTIONS[ErrorCode.OUT_OF_MEMORY]}"
        ):
            wait_for_job(submit_approved_study(), lambda status: None, print)
        assert wait_until(lambda: deployment.read_site_status("a").failure) == "out-of-memory"
        (deployment.base_directory / "a/fail").unlink()
        with (
            monkeypatch.context() as patch,
            raises_code("study-failed", match=os.strerror(errno.ENOSPC)),
        ):
            patch.setattr("fedrt.server.state.run_store.write_atomically", raise_disk_full)
            wait_for_job(submit_approved_study(), lambda status: None, print)
        submit_approved_study()
        wait_until(lambda: count_completed_rounds(deployment) > 2)


@pytest.mark.parametrize("has_out_option", [False, True])
def test_dry_run_needs_no_coordinator_and_writes_nothing(tmp_path, has_out_option):
    write_settings(tmp_path / "study.toml", STUDY)
    options = ["--site", "a", "--site", "b", "--score-only", "c", "--folder", tmp_path / "none"]
    if has_out_option:
        options += ["--out", tmp_path / "run"]
    output = LocalCluster(tmp_path).run_command(
        "run", tmp_path / "study.toml", "--dry-run", *options
    )
    assert re.search(r"multi-site/fold-2 +a, b +every site", output)
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_invited_site_is_rejected_until_admitted(deployment):
    deployment.join_site("a"), deployment.join_site("b", admit=False)
    with raises_code("site-not-admitted", match="b is invited"):
        deployment.submit_study(STUDY, deployment.run_directory, sites=["a", "B"])


def test_simulation_directory_is_rejected_as_a_run_directory(deployment):
    deployment.join_site("a")
    RunStore.open(deployment.run_directory, StudyManifest(study=STUDY, sites=("north", "south")))
    with raises_code("simulated-run"):
        deployment.submit_study(STUDY, deployment.run_directory)


def test_wait_for_job_does_not_follow_another_study_in_its_directory(deployment):
    deployment.join_site("a")
    with deployment.run_coordinator():
        first_job = deployment.submit_study(STUDY, deployment.run_directory)
        stop_study(deployment.run_directory)
        second_job = deployment.submit_study(
            STUDY.model_copy(update={"seed": 1}), deployment.run_directory
        )
        wait_until(lambda: deployment.read_server_status().study.job_id == second_job.id)
        with raises_code("job-superseded"):
            wait_for_job(
                first_job, lambda status: pytest.fail("received the second job's status"), print
            )


def test_shutdown_deletes_only_the_spooled_uploads(deployment):
    deployment.join_site("a")
    (user_file := deployment.server_directory / "incoming/b.request").parent.mkdir()
    user_file.touch()
    with deployment.run_coordinator():
        deployment.submit_study(STUDY, deployment.run_directory)
        client = deployment.create_fleet_client("a")
        client.activate_node()
        reply = Message(
            serialize_message(DoneReply(), os.urandom(6 << 20)),
            reply_to=wait_until(client.receive_request),
        )
        with pytest.raises(SessionResetError):
            client.send_reply(
                reply, lambda: not any((deployment.server_directory / SPOOL_DIRECTORY).iterdir())
            )
    assert user_file.exists()
    assert not any((deployment.server_directory / SPOOL_DIRECTORY).iterdir())


def test_listening_port_may_differ_from_the_public_port(deployment):
    deployment.join_site("a")
    with socket.create_server(("127.0.0.1", deployment.coordinator.port)):
        with raises_code("cannot-listen", match=rf"{os.strerror(errno.EADDRINUSE)}\. .* --port"):
            run_coordinator(deployment.server_directory, "127.0.0.1", threading.Event())
        with deployment.run_coordinator(port := find_free_port()):
            FleetClient(
                f"https://127.0.0.1:{port}",
                deployment.ssl_context,
                deployment.load_site_key("a"),
                print,
            ).activate_node()
            wait_until(lambda: deployment.read_server_status().sites[0].problem is None)


def test_concurrent_identical_commands_take_effect_once(deployment):
    deployment.join_site("a")
    with (
        deployment.run_coordinator(),
        deployment.run_site_agent("a"),
        ThreadPoolExecutor(4) as executor,
    ):
        jobs = list(
            executor.map(
                lambda _: deployment.submit_study(STUDY, deployment.run_directory),
                range(4),
            )
        )
        assert len({job.id for job in jobs}) == 1
        approve_study(deployment.get_site_directory("a"), jobs[0].manifest)
        wait_until(lambda: count_completed_rounds(deployment))
        with raises_code("already-running"):
            run_coordinator(
                deployment.server_directory, "127.0.0.1", threading.Event(), find_free_port()
            )
        with raises_code("already-running"):
            run_agent(deployment.get_site_directory("a"), threading.Event())
        assert (
            deployment.read_server_status().is_running
            and deployment.read_site_status("a").is_running
        )
        round_count_before = count_completed_rounds(deployment)
        wait_until(lambda: count_completed_rounds(deployment) > round_count_before)
