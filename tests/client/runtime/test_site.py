import errno
import json
import shutil

import pytest
import torch

from fedrt import __version__
from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.client.runtime.site import Site
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import ErrorCode
from fedrt.shared.model.weights import deserialize_weights, serialize_weights
from fedrt.shared.schema import messages
from tests.errors import raises_code
from tests.simulations.hospitals import make_tiny_study, write_tiny_patient, write_tiny_sites

RUN_ID = "0" * 16
SHARED_ARM, LOCAL_ARM = "multi-site/fold-1", "single-site/a/fold-1"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_tiny_sites(tmp_path_factory.mktemp("data"), a=7)["a"]


def open_site(data_directory, state_directory, **policy):
    settings = SiteSettings(
        data=data_directory, device="cpu", threads=1, policy=SitePolicy(**policy)
    )
    return Site(settings, state_directory, is_approved=lambda manifest, name: True)


def enroll_site(site, run=RUN_ID, version=__version__, **study):
    manifest = StudyManifest(study=make_tiny_study(**study), sites=("a", "b"))
    return site.handle_request(
        messages.EnrollSite(run=run, version=version, manifest=manifest, site="a")
    )[0]


def prepare_site(site, plan_changes=None, **study):
    plan = derive_plan(make_tiny_study(**study), [enroll_site(site, **study)])
    return site.handle_request(
        messages.PrepareCohort(run=RUN_ID, plan=plan.model_copy(update=plan_changes))
    )[0]


@pytest.fixture
def site(data_directory, tmp_path):
    site = open_site(data_directory, tmp_path)
    assert prepare_site(site, validation_share=0.5) == messages.DoneReply()
    return site


def fetch_initial_weights(site):
    return site.handle_request(messages.InitializeWeights(run=RUN_ID, arm=SHARED_ARM))[1]


def test_repeated_request_gets_the_same_reply_after_a_restart(site, data_directory):
    request, weights = (
        messages.TrainRound(run=RUN_ID, arm=SHARED_ARM, round=1),
        fetch_initial_weights(site),
    )
    response = site.handle_request(request, weights)
    assert response[1] not in (None, weights)
    assert (
        open_site(data_directory, site.state_directory).handle_request(request, weights) == response
    )


def test_restarted_site_with_a_warm_cache_rejects_a_deleted_patient(tmp_path):
    data_directory = write_tiny_sites(tmp_path, a=6)["a"]
    assert prepare_site(open_site(data_directory, tmp_path / "state")) == messages.DoneReply()
    shutil.rmtree(data_directory / "a3")
    request = messages.TrainRound(run=RUN_ID, arm=LOCAL_ARM, round=1)
    assert open_site(data_directory, tmp_path / "state").handle_request(request) == (
        messages.ErrorReply(code=ErrorCode.COHORT_CHANGED),
        None,
    )


def test_small_site_ranks_trials_by_a_validation_score_that_it_withholds(data_directory, tmp_path):
    site = open_site(data_directory, tmp_path)
    prepare_site(site, validation_share=0.5, experiments={"starts": 2})
    trials = (f"{LOCAL_ARM}/trial-1", f"{LOCAL_ARM}/trial-2")
    for trial in trials:
        site.handle_request(messages.TrainRound(run=RUN_ID, arm=trial, round=1))
    validated, _ = site.handle_request(messages.ValidateModel(run=RUN_ID, arm=trials[0], round=1))
    assert (validated.n_patients, validated.score) == (1, None)
    ranked, _ = site.handle_request(messages.RankTrials(run=RUN_ID, trials=trials, round=1))
    assert ranked.basis == "validation"


def test_small_site_trains_on_all_patients_and_sends_no_loss_or_local_weights(site):
    for round_number in (1, 2):
        trained, update = site.handle_request(
            messages.TrainRound(run=RUN_ID, arm=LOCAL_ARM, round=round_number)
        )
        assert (trained.is_finite, trained.loss, update) == (True, None, None)
        assert (trained.n_patients, trained.n_validation_patients) == (3, 0)
    assert site.handle_request(messages.ScoreModel(run=RUN_ID, arm=LOCAL_ARM, round=2)) == (
        messages.DoneReply(),
        None,
    )
    assert (site.get_run_directory(RUN_ID) / "models" / f"{LOCAL_ARM}.safetensors").exists()


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (
            messages.TrainRound(run=RUN_ID, arm="single-site/b/fold-1", round=1),
            ErrorCode.BAD_REQUEST,
        ),
        (
            messages.TrainRound(run=RUN_ID, arm="third-party/without-a/all-patients", round=1),
            ErrorCode.BAD_REQUEST,
        ),
        (messages.TrainRound(run=RUN_ID, arm="../../elsewhere", round=1), ErrorCode.BAD_REQUEST),
        (messages.TrainRound(run=RUN_ID, arm=SHARED_ARM, round=3), ErrorCode.BAD_REQUEST),
        (messages.DetectStructures(run=RUN_ID, arm=SHARED_ARM, round=2), ErrorCode.BAD_REQUEST),
        (messages.TrainRound(run=RUN_ID, arm=SHARED_ARM, round=2), ErrorCode.STATE_LOST),
        (messages.TrainRound(run="1" * 16, arm=SHARED_ARM, round=1), ErrorCode.STATE_LOST),
        (messages.SummarizeScores(run=RUN_ID), ErrorCode.STATE_LOST),
    ],
)
def test_request_outside_the_study_is_rejected(site, request_, code):
    assert site.handle_request(request_, fetch_initial_weights(site)) == (
        messages.ErrorReply(code=code),
        None,
    )


def test_invalid_weights_are_rejected(site):
    weights = deserialize_weights(fetch_initial_weights(site))
    name = next(name for name, array in weights.items() if array.ndim > 1)
    for invalid_weights in (
        None,
        b"junk",
        serialize_weights(weights | {name: weights[name] * float("nan")}),
    ):
        reply, _ = site.handle_request(
            messages.TrainRound(run=RUN_ID, arm=SHARED_ARM, round=1), invalid_weights
        )
        assert reply == messages.ErrorReply(code=ErrorCode.BAD_REQUEST)


@pytest.mark.parametrize(
    "changes",
    [{"patch": (1024,) * 3}, {"channels": (1024, 1024)}, {"spacing_mm": (0.01,) * 3}],
    ids=str,
)
def test_oversized_plan_is_rejected_before_allocation(data_directory, tmp_path, changes):
    site = open_site(data_directory, tmp_path, max_parameters=10**6)
    assert prepare_site(site, changes) == messages.ErrorReply(code=ErrorCode.PLAN_TOO_LARGE)


@pytest.mark.parametrize(
    ("policy", "request_", "code"),
    [
        ({}, {"version": "0.0.0"}, ErrorCode.VERSION_MISMATCH),
        ({"min_patients": 8}, {}, ErrorCode.TOO_FEW_PATIENTS),
        ({}, {"experiments": {"sizes": [4]}}, ErrorCode.AGAINST_POLICY),
        ({}, {"scoring": {"primary": "dise"}}, ErrorCode.BAD_REQUEST),
        ({}, {"structures": ["Heart"]}, ErrorCode.BAD_DATA),
    ],
)
def test_invalid_enrollment_is_rejected(data_directory, tmp_path, policy, request_, code):
    assert enroll_site(
        open_site(data_directory, tmp_path, **policy), **request_
    ) == messages.ErrorReply(code=code)


def test_enrollment_under_an_unlisted_site_name_is_rejected(data_directory, tmp_path):
    manifest = StudyManifest(study=make_tiny_study(), sites=("a", "b"))
    request = messages.EnrollSite(run=RUN_ID, version=__version__, manifest=manifest, site="c")
    reply, _ = open_site(data_directory, tmp_path).handle_request(request)
    assert reply == messages.ErrorReply(code=ErrorCode.NOT_APPROVED)


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    ("arm", "patient_count_by_trainer"),
    [
        ("source/fold-1", None),
        ("source/fold-1", {"a": 99, "b": 99}),  # the manifest does not list b as a source
        (SHARED_ARM, {"a": 99}),
        (SHARED_ARM, {"a": 99, "stranger": 99}),
    ],
)
def test_model_of_one_site_needs_release_own_models(
    data_directory, tmp_path, arm, patient_count_by_trainer, is_released
):
    site = open_site(data_directory, tmp_path, release_own_models=is_released)
    prepare_site(site, sources=["a"], strategies=["source", "multi-site"])
    request = messages.TrainRound(
        run=RUN_ID, arm=arm, round=1, patient_count_by_trainer=patient_count_by_trainer
    )
    reply, update = site.handle_request(request, fetch_initial_weights(site))
    assert (update is not None) == is_released
    assert is_released or reply == messages.ErrorReply(code=ErrorCode.AGAINST_POLICY)


def test_second_run_of_a_study_rejects_an_added_patient(tmp_path):
    data_directory = write_tiny_sites(tmp_path, a=5)["a"]
    prepare_site(site := open_site(data_directory, tmp_path / "state"))
    write_tiny_patient(data_directory / "newcomer", 99)
    assert enroll_site(site, run="2" * 16) == messages.ErrorReply(code=ErrorCode.COHORT_CHANGED)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (KeyError("/data/Jane Doe"), ErrorCode.INTERNAL),
        (OSError(errno.ENOSPC, "full", "/data/Jane Doe"), ErrorCode.DISK_FULL),
        (torch.OutOfMemoryError("CUDA out of memory: Jane Doe"), ErrorCode.OUT_OF_MEMORY),
    ],
)
def test_error_is_sent_as_a_code_and_the_round_can_be_retried(site, caplog, error, code):
    def raise_error(*arguments):
        raise error

    task, request = (
        site.get_session(RUN_ID).task,
        messages.TrainRound(run=RUN_ID, arm=LOCAL_ARM, round=1),
    )
    task.compute_loss = raise_error
    assert site.handle_request(request) == (messages.ErrorReply(code=code), None)
    assert "Jane Doe" in caplog.text
    assert "Jane Doe" not in (site.state_directory / AUDIT_FILE).read_text()
    del task.compute_loss
    assert site.handle_request(request)[0].steps == 2


def test_audit_log_records_replies_and_detects_an_edit(site, data_directory):
    weights, path = fetch_initial_weights(site), site.state_directory / AUDIT_FILE
    with path.open("a") as file:
        file.write('{"cut short')
    open_site(data_directory, site.state_directory).handle_request(
        messages.SummarizeScores(run=RUN_ID)
    )
    entries = list(read_audit_log(path))
    assert [entry.reply["kind"] for entry in entries] == ["enrolled", "done", "done", "failed"]
    assert entries[2].weight_bytes == len(weights)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([json.dumps(json.loads(lines[0])) + "\n", *lines[1:]]))
    with raises_code("audit-log-modified"):
        list(read_audit_log(path))
