"""No model of one site leaves it, whether the study or a dropped site would cause that."""

import json
from unittest.mock import patch

import pytest

from fedrt.cli.tables import print_study_summary
from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.dataset.enrollment import ENROLLMENT_RECORD_FILE
from fedrt.client.privacy.audit import AUDIT_FILE, read_audit_log
from fedrt.client.runtime.site import Site
from fedrt.server import app
from fedrt.server.state.results import RESULTS_FILE, StudyResults
from fedrt.server.state.run_store import RUN_FILE, RunRecord, RunStore
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import ErrorCode
from fedrt.shared.schema import messages
from fedrt.simulations.in_process import _run_server_app
from tests.errors import raises_code
from tests.simulations.hospitals import make_tiny_study, write_tiny_sites


class Federation:
    """Sites with a deployment's defaults, and a coordinator, in this process."""

    def __init__(self, data_directories, base_directory):
        self.data_directories, self.base_directory = data_directories, base_directory
        self.run_directory = base_directory / "run"
        self.sites = {}

    def run_study(self, site_names, *, dropped=(), releasing=(), report=False, **study):
        manifest = StudyManifest(study=make_tiny_study(**study), sites=site_names)
        store = RunStore.open(self.run_directory, manifest)
        for name in dropped:
            store.drop_site(name)
        for name in store.active_sites:
            policy = SitePolicy(release_own_models=name in releasing)
            settings = SiteSettings(
                data=self.data_directories[name], device="cpu", threads=1, policy=policy
            )
            self.sites[name] = Site(
                settings, self.base_directory / name, is_approved=lambda manifest, name: True
            )
        with patch.object(app, "write_report", app.write_report if report else lambda *_: None):
            _run_server_app(store, self.sites, lambda status: None)
        return StudyResults.load(self.run_directory / RESULTS_FILE)

    def run_until_round_2(self, site_names, **options):
        commit_record = RunStore.commit_record

        def commit_first_round(store, record, weights=None):
            if record.rounds_done > 1:
                raise InterruptedError
            commit_record(store, record, weights)

        with (
            patch.object(RunStore, "commit_record", commit_first_round),
            pytest.raises(InterruptedError),
        ):
            self.run_study(site_names, **options)

    def downgrade_enrollments(self):
        for path in self.base_directory.glob(f"*/runs/*/{ENROLLMENT_RECORD_FILE}"):
            fields = json.loads(path.read_text())
            del fields["has_one_site_approval"]
            path.write_text(json.dumps(fields))

    def list_sent_updates(self, site_name):
        entries = read_audit_log(self.base_directory / site_name / AUDIT_FILE)
        return [
            entry.request["arm"]
            for entry in entries
            if entry.weight_bytes and entry.request["kind"] != "initialise"
        ]


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    return write_tiny_sites(tmp_path_factory.mktemp("data"), north=5, south=5, east=7)


@pytest.fixture
def federation(data_directories, tmp_path):
    return Federation(data_directories, tmp_path)


def list_scored_strategies(results):
    return {variant.name for summary in results.summaries.values() for variant in summary.variants}


@pytest.mark.parametrize("releasing", [(), ("south",)])
def test_third_party_of_two_sites_is_omitted(federation, capsys, releasing):
    results = federation.run_study(("north", "south"), releasing=releasing, report=not releasing)
    assert {arm.split("/")[0] for arm in federation.list_sent_updates("north")} == {"multi-site"}
    assert list_scored_strategies(results) == {"multi-site", "single-site", "fine-tune"}
    print_study_summary(results, federation.run_directory)
    notice = "Omitted: third-party. A model trained at north alone"
    if releasing:
        assert notice in capsys.readouterr().out
    else:
        assert "Omitted: third-party." in (federation.run_directory / "report.html").read_text()
    # Summaries of different strategies may cover different patients, and so could be subtracted.
    request = messages.SummarizeScores(
        run=RunRecord.load(federation.run_directory / RUN_FILE).id,
        omitted_strategies=("third-party", "fine-tune"),
    )
    reply, _ = federation.sites["north"].handle_request(request)
    assert reply == messages.ErrorReply(code=ErrorCode.AGAINST_POLICY)


def test_only_source_is_omitted_with_its_fine_tuning(federation):
    strategies = ["source", "fine-tune", "single-site"]
    results = federation.run_study(
        ("north", "south"), sources=["north"], strategies=strategies, report=True
    )
    assert results.omitted_strategies.keys() == {"source", "fine-tune"}
    assert federation.list_sent_updates("north") == []


def test_dropping_one_of_two_sites_omits_the_shared_models(federation):
    federation.run_until_round_2(("north", "south"))
    earlier_updates = federation.list_sent_updates("north")
    results = federation.run_study(("north", "south"), dropped=["south"])
    assert federation.list_sent_updates("north") == earlier_updates
    assert list_scored_strategies(results) == {"single-site"}
    assert not list(federation.run_directory.glob("models/**/*.safetensors"))


def test_drop_that_leaves_too_few_patients_is_refused_and_not_stored(federation):
    site_names, study = ("north", "south", "east"), {"strategies": ["multi-site"]}
    with raises_code("all-strategies-omitted", match="fewer than 5 patients"):
        federation.run_study(site_names, dropped=["east"], **study)
    assert federation.list_sent_updates("north") == []
    run = RunRecord.load(federation.run_directory / RUN_FILE)
    assert run.dropped == ()

    federation.run_until_round_2(site_names, **study)
    site, arm = federation.sites["north"], "multi-site/fold-1"
    _, weights = site.handle_request(messages.InitializeWeights(run=run.id, arm=arm))
    request = messages.TrainRound(
        run=run.id, arm=arm, round=1, patient_count_by_trainer={"north": 99, "south": 1}
    )
    assert site.handle_request(request, weights) == (
        messages.ErrorReply(code=ErrorCode.AGAINST_POLICY),
        None,
    )


@pytest.mark.parametrize(("has_trained", "expected"), [(False, "north"), (True, "north, south")])
def test_model_card_names_the_sites_that_trained(federation, has_trained, expected):
    options = {"releasing": ["north"], "strategies": ["multi-site", "fine-tune"]}
    if has_trained:
        federation.run_until_round_2(("north", "south"), **options)
    federation.run_study(("north", "south"), dropped=["south"], **options)
    cards = list(federation.base_directory.rglob("model-card.md"))
    assert len(cards) == 4  # two models, at the coordinator and at north
    for card in cards:
        assert f"**Training sites:** {expected}\n" in card.read_text()


def test_one_site_run_of_release_0_2_resumes(federation):
    study = {"strategies": ["multi-site"]}
    federation.run_until_round_2(("north",), releasing=["north"], **study)
    with raises_code("all-strategies-omitted", match="release_own_models"):
        federation.run_study(("north",), **study)
    federation.downgrade_enrollments()
    assert list_scored_strategies(federation.run_study(("north",), **study)) == {"multi-site"}


@pytest.mark.parametrize(
    ("options", "expected_omissions"),
    [
        pytest.param({}, set(), id="default"),
        pytest.param({"dropped": ["south"]}, {"multi-site", "third-party", "fine-tune"}, id="drop"),
        pytest.param(
            {"sources": ["north"], "strategies": ["source", "single-site"]}, {"source"}, id="source"
        ),
    ],
)
def test_two_site_run_of_release_0_2_keeps_only_the_approved_one_site_models(
    federation, options, expected_omissions
):
    site_names = ("north", "south")
    federation.run_until_round_2(site_names, releasing=site_names, **options | {"dropped": ()})
    federation.downgrade_enrollments()
    assert (
        federation.run_study(site_names, **options).omitted_strategies.keys() == expected_omissions
    )
