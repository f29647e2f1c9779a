"""Describe the stored formats. `python -m tests.releases.formats` pins them at a release."""

import importlib
import json
import pkgutil
from pathlib import Path

import fedrt
from fedrt.client.device import Device
from fedrt.client.tasks import create_task
from fedrt.client.training.optimizer import GRAD_SCALER_STATE_KEYS, Optimizer
from fedrt.client.training.trainer import OPTIMIZER_KEY_PREFIX
from fedrt.shared.config.plan import Plan
from fedrt.shared.config.registry import TRAITS_BY_TASK
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.records import Record
from fedrt.strategies import build_study_arms

PINNED_DIRECTORY = Path(__file__).with_name("pinned")
STUDY_SETTINGS = (
    {"structures": ["Heart"]},
    {"structures": ["Breast_L", "Rückenmark"], "recipe": "paper"},
    {"task": "cbct-to-ct"},
    {"task": "cbct-to-ct", "recipe": "paper", "sources": ["a"], "strategies": ["source"]},
    {
        "structures": ["Bladder"],
        "seed": 7,
        "plan": {"network": "my-network", "spacing_mm": [1, 1, 2.5]},
        "scoring": {"primary": "dice", "margin": 0.02},
        "experiments": {"sizes": [8, 4], "subgroups": ["prone"], "learning_rates": [1e-5]},
    },
)


def iter_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        if subclass.__module__.startswith("fedrt."):
            yield subclass
            yield from iter_subclasses(subclass)


def collect_schemas():
    """Return the JSON schemas of all records, and of the dataclasses and enums within them."""
    for module in pkgutil.walk_packages(fedrt.__path__, "fedrt."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    schemas = []
    for record_class in iter_subclasses(Record):
        schema = record_class.model_json_schema(mode="serialization")
        for candidate in (*schema.pop("$defs", {}).values(), schema):
            if candidate not in schemas:
                schemas.append(candidate)
    return schemas


def list_keys(schema):
    """List an enum's values, or an object's keys with `key=value` for each of their literals."""
    keys = list(schema.get("enum", ()))
    for key, field in schema.get("properties", {}).items():
        literals = [field["const"]] if "const" in field else field.get("enum", ())
        keys += [key, *(f"{key}={literal}" for literal in literals)]
    return sorted(key.replace(" ", "_") for key in keys)  # spaces separate keys in pinned files


def build_task(network_name):
    task_name = next(
        name for name, traits in TRAITS_BY_TASK.items() if network_name in traits.networks
    )
    structures = ["Heart", "Liver"] if TRAITS_BY_TASK[task_name].has_structures else []
    study = Study(task=task_name, structures=structures, plan={"network": network_name})
    plan = Plan(
        spacing_mm=(3, 1, 1),
        patch=(1 if TRAITS_BY_TASK[task_name].on_slices else 16, 64, 64),
        windows_hu=((-160, 240), (-1000, 1500)),
        network=network_name,
        channels=(4, 8, 16),
        strides=((1, 2, 2), (1 if TRAITS_BY_TASK[task_name].on_slices else 2, 2, 2)),
        dropout=0.1,
    )
    return create_task(study, plan, Device.from_name("cpu", 1))


def format_shapes(tensors):
    return {name: str(list(tensor.shape)) for name, tensor in tensors.items()}


def describe_network(network_name):
    return format_shapes(build_task(network_name).create_network().state_dict())


def describe_optimizer(optimizer_name):
    """Return the shapes of the optimizer's tensors in a BibNet checkpoint, by name."""
    task = build_task("bibnet")
    network = task.create_network()
    arm, *_ = build_study_arms(StudyManifest(study=task.study, sites=("north", "south"))).values()
    optimizer = Optimizer(
        optimizer_name,
        network,
        config=task.optimizer_config,
        schedule=arm.schedule,
        device=task.device,
        state={},
    )
    optimizer.accumulate_gradients(sum(parameter.sum() for parameter in network.parameters()))
    optimizer.step(0)
    shapes = format_shapes(optimizer.state_dict())
    shapes |= dict.fromkeys(
        GRAD_SCALER_STATE_KEYS.values(), "[]"
    )  # written only with float16, on a GPU
    return {OPTIMIZER_KEY_PREFIX + name: shape for name, shape in shapes.items()}


def main():
    studies = [Study(**settings) for settings in STUDY_SETTINGS]
    networks = [name for traits in TRAITS_BY_TASK.values() for name in traits.networks]
    formats = {
        "studies": {study.id: study.model_dump_json() for study in studies},
        "records": sorted(
            filter(None, (" ".join(list_keys(schema)) for schema in collect_schemas()))
        ),
        "networks": {name: describe_network(name) for name in networks},
        "optimizers": {name: describe_optimizer(name) for name in ("muon", "adam")},
    }
    PINNED_DIRECTORY.mkdir(exist_ok=True)
    path = PINNED_DIRECTORY / f"{fedrt.__version__}.json"
    path.write_text(json.dumps(formats, indent=1) + "\n")


if __name__ == "__main__":
    main()
