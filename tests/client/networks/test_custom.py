import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks import nets as monai

import fedrt
from fedrt import FedrtError, NetworkSpec
from fedrt.client.config import SitePolicy, SiteSettings
from fedrt.client.device import Device
from fedrt.client.networks.custom import compute_network_signature
from fedrt.client.networks.loader import iter_custom_network_lines
from fedrt.client.runtime.site import Site
from fedrt.client.tasks.validation import (
    create_validated_task,
    smoke_test_network,
    validate_network,
)
from fedrt.client.training.optimizer import Optimizer
from fedrt.server.orchestration.planning import derive_plan
from fedrt.shared.config.plan import GeometrySummary, HardwareSummary
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.errors import ErrorCode
from fedrt.shared.model.file import TrainedModel
from fedrt.shared.schema import messages
from fedrt.simulations.local_cluster import run_on_local_cluster
from fedrt.strategies.core.arm import TrainingSchedule
from tests.cli.command import invoke_cli
from tests.client.networks import custom_networks
from tests.client.networks.custom_networks import NETWORKS_MODULE
from tests.docs.pages import REPOSITORY_ROOT
from tests.errors import raises_code
from tests.simulations.hospitals import make_tiny_study, read_csv_rows, write_tiny_sites

CPU = Device.from_name("cpu", 1)
RUN_ID = "0" * 16
STUDY = make_tiny_study(strategies=["multi-site"], plan={"network": "mine"})
SPEC = NetworkSpec(
    in_channels=2, out_channels=2, patch=(8, 8, 8), channels=(4, 8), strides=((2, 2, 2),), dropout=0
)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_tiny_sites(tmp_path_factory.mktemp("data"), north=6, south=5)


def write_site_file(path, data, factory_name):
    path.write_text(f"data = '{data}'\n[Networks]\nMine = '{NETWORKS_MODULE}:{factory_name}'\n")
    return path


def make_site_settings(factory, **overrides):
    return SiteSettings(networks={"mine": factory}, device="cpu", threads=1, **overrides)


def make_enrolled_site(spacing_mm=(3, 2, 2), extent_mm=(300, 400, 400), **overrides):
    geometry = GeometrySummary(spacing_mm=spacing_mm, extent_mm=extent_mm)
    overrides.setdefault("hardware", HardwareSummary(kind="cpu"))
    return messages.EnrolledSite(n_patients=9, n_scans=9, geometry=geometry, **overrides)


def make_task(factory, study=STUDY):
    signature = validate_network(study, make_site_settings(factory), CPU)
    plan = derive_plan(study, [make_enrolled_site(network=signature)])
    return create_validated_task(study, plan, make_site_settings(factory), CPU)


def read_weight_bytes(run):
    paths = sorted(run.models.rglob("*.safetensors"))
    models = [sorted(TrainedModel.load(path).weights.items()) for path in paths]
    return [array.tobytes() for model in models for _, array in model]


@pytest.fixture(scope="module")
def edge_case_run(sites, tmp_path_factory):
    study = make_tiny_study(
        strategies=["multi-site", "fine-tune", "pooled"],
        training={"rounds": 3, "local_steps": 12},
        plan={"network": "mine", "patch": (14, 12, 10)},
    )
    directory = tmp_path_factory.mktemp("edge-case")
    site_files = {
        name: write_site_file(directory / f"{name}.toml", data, "EdgeCaseNetwork")
        for name, data in sites.items()
    }
    return study, site_files, fedrt.simulate(study, site_files, out=directory / "run", threads=1)


def test_edge_case_network_learns_and_is_reproducible(edge_case_run, tmp_path):
    study, site_files, run = edge_case_run
    totals = [
        row
        for row in read_csv_rows(run.scores)
        if (row["site"], row["structure"]) == ("all", "all")
    ]
    assert min(float(row["mean"]) for row in totals if row["metric"] == "dice") > 0.5
    torch.manual_seed(1)
    assert read_weight_bytes(
        fedrt.simulate(study, site_files, out=tmp_path, threads=1)
    ) == read_weight_bytes(run)


def test_model_stores_tied_weights_once_and_card_names_network(edge_case_run):
    model_directory = edge_case_run[2].models / "multi-site"
    stored = TrainedModel.load(model_directory / "fold-1.safetensors")
    assert {"body.mix.weight", "body.tied.weight"} & stored.weights.keys() == {"body.mix.weight"}
    assert "mine, a custom network" in (model_directory / "model-card.md").read_text()
    assert NETWORKS_MODULE.encode() not in (model_directory / "fold-1.safetensors").read_bytes()


@pytest.mark.parametrize("command_name", ["predict", "evaluate"])
def test_model_requires_its_training_network(edge_case_run, sites, tmp_path, command_name):
    arguments = (
        command_name,
        edge_case_run[2].models / "multi-site",
        sites["south"],
        "--out",
        tmp_path / "out",
    )
    assert "neither built in nor listed" in invoke_cli(*arguments)
    other_site_file = write_site_file(tmp_path / "other.toml", ".", "build_basic_network")
    assert "differs from" in invoke_cli(*arguments, "--site", other_site_file)
    assert invoke_cli(*arguments, "--site", edge_case_run[1]["south"]) == 0


def test_split_and_dry_run_read_network_from_site_file_in_data(sites, tmp_path):
    data = shutil.copytree(sites["north"], tmp_path / "data")
    write_site_file(data / "Site.TOML", ".", "build_basic_network")
    study = tmp_path / "study.toml"
    study.write_text(
        'structures = ["Ball"]\nstrategies = ["multi-site"]\nfolds = 2\n'
        'training = {rounds = 1, local_steps = 1}\nplan = {network = "MINE", patch = [9, 9, 9]}'
    )
    for options in (["--dry-run"], ["--out", tmp_path / "run"]):
        assert invoke_cli("simulate", study, "--split", data, "--sites", 2, *options) == 0


@pytest.mark.parametrize(
    "factory_name", ["build_leaky_relu_network", "build_wide_network", "build_dropout_network"]
)
def test_network_mismatch_names_sites_and_is_recoverable(sites, tmp_path, factory_name):
    site_files = {
        "north": write_site_file(tmp_path / "n.toml", sites["north"], "build_basic_network")
    }
    site_files["south"] = write_site_file(tmp_path / "s.toml", sites["south"], factory_name)
    with pytest.raises(FedrtError, match="one network at north, and another at south"):
        fedrt.simulate(STUDY, site_files, out=tmp_path / "run")
    assert not (tmp_path / "run/arms").exists()
    assert fedrt.simulate(
        STUDY,
        site_files,
        out=tmp_path / "run",
        networks={"mine": custom_networks.build_basic_network},
    ).advice
    with pytest.raises(FedrtError, match="`mine` differs from"):
        fedrt.simulate(
            STUDY,
            site_files,
            out=tmp_path / "run",
            networks={"mine": custom_networks.build_leaky_relu_network},
        )


@pytest.mark.parametrize(
    ("configured_networks", "code", "expected_text"),
    [
        ({}, ErrorCode.NETWORK_MISSING, "neither built in nor listed"),
        (
            {"mines": f"{NETWORKS_MODULE}:build_basic_network"},
            ErrorCode.NETWORK_MISSING,
            "Did you mean `mines`",
        ),
        ({"mine": "nowhere.nets:build"}, ErrorCode.NETWORK_MISSING, "cannot be imported"),
        ({"mine": f"{NETWORKS_MODULE}:NETWORKS_MODULE"}, ErrorCode.NETWORK_MISSING, "not callable"),
        (
            {"mine": f"{NETWORKS_MODULE}:build_numpy_initialized_network"},
            ErrorCode.NETWORK_UNFIT,
            f"built by {NETWORKS_MODULE}:build_numpy_initialized_network",
        ),
    ],
)
def test_site_reports_details_locally_and_only_code_to_coordinator(
    sites, tmp_path, configured_networks, code, expected_text
):
    settings = SiteSettings(
        data=sites["north"], networks=configured_networks, device="cpu", threads=1
    )
    assert expected_text in " ".join(iter_custom_network_lines(STUDY, settings))
    site = Site(settings, tmp_path, is_approved=lambda manifest, name: True)
    manifest = StudyManifest(study=STUDY, sites=("a", "b"))
    request = messages.EnrollSite(
        run=RUN_ID, version=fedrt.__version__, manifest=manifest, site="a"
    )
    assert site.handle_request(request) == (messages.ErrorReply(code=code), None)


@pytest.mark.slow
def test_deployed_study_stops_until_missing_network_is_listed(sites, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    manifest, run_directory = StudyManifest(study=STUDY, sites=tuple(sites)), tmp_path / "deployed"
    configured_networks = {
        name: make_site_settings(f"{NETWORKS_MODULE}:EdgeCaseNetwork", data=data)
        for name, data in sites.items()
    }
    incomplete_settings = configured_networks | {
        "south": SiteSettings(data=sites["south"], device="cpu", threads=1)
    }
    with pytest.raises(FedrtError, match="south cannot load the study's network"):
        run_on_local_cluster(manifest, incomplete_settings, run_directory, lambda status: None)
    assert not (run_directory / "arms").exists()
    run_on_local_cluster(manifest, configured_networks, run_directory, lambda status: None)
    networks = {"mine": custom_networks.EdgeCaseNetwork}
    simulated = fedrt.simulate(STUDY, sites, out=tmp_path / "run", networks=networks, threads=1)
    assert read_weight_bytes(fedrt.report(run_directory)) == read_weight_bytes(simulated) != []


@pytest.mark.parametrize("name", ["this:s", "this.s", "../this", "a\\b", "", "x" * 65])
def test_study_rejects_import_path_as_network_name(name):
    with raises_code("invalid-settings", match=r"plan\.network: .* not a network name"):
        fedrt.load_study({"structures": ["A"], "plan": {"network": name}})


def test_network_name_is_never_imported():
    with raises_code(ErrorCode.NETWORK_MISSING, match="`this`"):
        validate_network(
            make_tiny_study(plan={"network": "this"}),
            make_site_settings(custom_networks.build_basic_network),
            CPU,
        )
    assert "this" not in sys.modules


def test_plan_cannot_override_approved_network():
    plan = make_task(custom_networks.build_basic_network).plan
    with raises_code(ErrorCode.BAD_REQUEST, match="`mine`"):
        create_validated_task(
            make_tiny_study(), plan, make_site_settings(custom_networks.build_basic_network), CPU
        )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"plan": {"network": "bibnte"}}, "Did you mean `bibnet`"),
        ({"plan": {"network": "U-Nett"}}, "Did you mean `unet`"),
        ({"plan": {"network": "cyclegan"}}, "takes bibnet or unet"),
        ({"plan": {"network": "mine"}, "task": "cbct-to-ct", "structures": []}, "takes residual"),
    ],
)
def test_study_rejects_misspelled_or_incompatible_builtin_network(table, message):
    with raises_code("invalid-settings", match=message):
        fedrt.load_study({"structures": ["A"]} | table)


@pytest.mark.parametrize("name", ["unetr", "vnet", "nnunet", "dynunet", "my-unet", "bibnet2"])
def test_name_similar_to_builtin_network_is_allowed(name):
    assert make_tiny_study(plan={"network": name}).plan.has_custom_network


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("UNet = 'a:b'", "is built in"),
        ("my-net = 'a:b'\nMy_Net = 'a:c'", "listed twice"),
        ("mine = 'nets.py'", "a colon and a function"),
        ("mine = 3", "mine: 3 "),
    ],
)
def test_invalid_networks_table_is_rejected(tmp_path, lines, message):
    (tmp_path / "site.toml").write_text(f"[networks]\n{lines}")
    with raises_code("invalid-settings", match=message):
        SiteSettings.from_toml_file(tmp_path / "site.toml")


@pytest.mark.parametrize(
    ("message", "factory"), custom_networks.INVALID_FACTORIES_BY_MESSAGE.items()
)
def test_contract_violation_is_reported(message, factory):
    with raises_code(ErrorCode.NETWORK_UNFIT, match=f"`mine` .*{message}"):
        validate_network(STUDY, make_site_settings(factory), CPU)


def test_checkpointing_without_dropout_is_accepted():
    def build_network(spec):
        return custom_networks.CheckpointedSequential(
            custom_networks.build_basic_network(spec, torch.nn.Dropout(0), torch.nn.Dropout3d(0))
        )

    assert validate_network(STUDY, make_site_settings(build_network), CPU)


def test_site_limits_apply_before_network_is_allocated():
    def build_huge_network(spec):
        return custom_networks.build_basic_network(spec, width=2**36)

    def build_value_dependent_network(spec):
        return custom_networks.build_basic_network(spec, width=int(torch.tensor(400)))

    policy = SitePolicy(max_parameters=10_000)
    for factory in (build_huge_network, build_value_dependent_network):
        with raises_code(ErrorCode.PLAN_TOO_LARGE, match="max_parameters"):
            validate_network(STUDY, make_site_settings(factory, policy=policy), CPU)
    study = make_tiny_study(plan={"network": "mine", "patch": (1024, 1024, 1024)})
    with raises_code(ErrorCode.PLAN_TOO_LARGE, match="max_batch_voxels"):
        validate_network(study, make_site_settings(custom_networks.build_basic_network), CPU)


def test_muon_excludes_output_layer_in_any_declaration_order():
    task = make_task(custom_networks.EdgeCaseNetwork)
    network, schedule = task.create_network(), TrainingSchedule.from_study(STUDY)
    optimizer = Optimizer(
        "muon", network, config=task.optimizer_config, schedule=schedule, device=CPU, state={}
    )
    optimizer.accumulate_gradients(network(torch.rand(1, 2, *task.plan.patch)).square().mean())
    optimizer.step(0)
    state = optimizer.state_dict()
    assert {"body.head.weight:exp_avg", "body.stem.weight:velocity"} <= state.keys()


def test_gradients_are_correct_when_kernel_exceeds_input_depth():
    task = make_task(
        custom_networks.build_basic_network,
        make_tiny_study(plan={"network": "mine", "patch": (4, 4, 2)}),
    )
    network, images = task.create_network().train(), torch.rand(4, 2, 2, 4, 4)
    (expected,) = torch.autograd.grad(network(images).sum(), network.body[0].weight)
    with torch.autocast("cpu", torch.bfloat16):
        (actual,) = torch.autograd.grad(network(images).sum(), network.body[0].weight)
    torch.testing.assert_close(actual, expected)


def test_signature_matches_stored_models():
    signature = compute_network_signature(custom_networks.build_basic_network, SPEC)
    assert signature.layout == "201649ae0110c58c"
    np.testing.assert_allclose(signature.response[:3], [-0.0551, 0.0164, 0.5676], atol=1e-4)


@given(
    st.tuples(*[st.floats(0.3, 6)] * 3),
    st.tuples(*[st.floats(20, 900)] * 3),
    st.sampled_from([HardwareSummary(kind="cpu"), HardwareSummary(kind="cuda", memory_gb=12)]),
    st.none() | st.tuples(*[st.integers(1, 200)] * 3),
)
def test_plan_uses_configured_patch_or_multiple_of_16(spacing_mm, extent_mm, hardware, patch):
    study = make_tiny_study(plan={"network": "mine", "patch": patch, "channels": None})
    plan = derive_plan(study, [make_enrolled_site(spacing_mm, extent_mm, hardware=hardware)])
    assert plan.patch == patch[::-1] if patch else not np.remainder(plan.patch, 16).any()


MONAI_FACTORIES = {
    "SegResNet": lambda spec: monai.SegResNet(
        3, 8, spec.in_channels, spec.out_channels, dropout_prob=0.2
    ),
    "DynUNet": lambda spec: monai.DynUNet(
        3,
        spec.in_channels,
        spec.out_channels,
        [3] * 3,
        [1, *spec.strides],
        spec.strides,
        spec.channels,
    ),
    "AttentionUnet": lambda spec: monai.AttentionUnet(
        3, spec.in_channels, spec.out_channels, spec.channels, spec.strides, dropout=0.1
    ),
    "BasicUNet": lambda spec: monai.BasicUNet(3, spec.in_channels, spec.out_channels, [4] * 6),
}


@pytest.mark.parametrize("name", MONAI_FACTORIES)
def test_monai_network_accepts_derived_plan(name):
    plan = {"network": "mine", "patch": None, "channels": (4, 4, 4)}
    task = make_task(MONAI_FACTORIES[name], make_tiny_study(plan=plan, training={"batch_size": 8}))
    smoke_test_network(task, make_site_settings(MONAI_FACTORIES[name]))
    assert isinstance(task.create_network().body, getattr(monai, name))
