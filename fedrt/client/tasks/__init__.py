"""Learning tasks. Each is a package with a defaults.toml, and a task.py that defines `TASK`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedrt.client.device import Device
    from fedrt.client.networks.spec import NetworkFactory
    from fedrt.client.training.task import Task
    from fedrt.shared.config.plan import Plan
    from fedrt.shared.config.study import Study


def create_task(
    study: Study, plan: Plan, device: Device, network_factory: NetworkFactory | None = None
) -> Task:
    """Create the study's task. `network_factory` is required for a custom network."""
    return get_task_class(study)(study, plan, device, network_factory)


def get_task_class(study: Study) -> type[Task]:
    return import_module(f"{__name__}.{study.task.replace('-', '_')}.task").TASK
