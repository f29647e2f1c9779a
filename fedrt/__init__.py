"""Federated training of radiotherapy imaging models. docs/python.md describes this API."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from fedrt._import_hooks import GdcmImportHook, MonaiImportHook

__version__ = "0.3.0.dev0"

# Flower reads these on import, and child processes inherit them. They disable outbound requests.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)
sys.meta_path[:0] = MonaiImportHook(), GdcmImportHook()

__all__ = [
    "Check",
    "CheckedScan",
    "Evaluation",
    "FedrtError",
    "NetworkSpec",
    "Prediction",
    "Run",
    "Study",
    "check",
    "demo",
    "evaluate",
    "load_study",
    "predict",
    "report",
    "simulate",
]

_MODULE_BY_EXPORT = {
    "Check": "fedrt.api.check",
    "CheckedScan": "fedrt.api.check",
    "Evaluation": "fedrt.client.inference.results",
    "FedrtError": "fedrt.shared.errors",
    "NetworkSpec": "fedrt.client.networks.spec",
    "Prediction": "fedrt.client.inference.results",
    "Run": "fedrt.api.studies",
    "Study": "fedrt.shared.config.study",
    "check": "fedrt.api.check",
    "demo": "fedrt.api.studies",
    "evaluate": "fedrt.api.inference",
    "load_study": "fedrt.api.studies",
    "predict": "fedrt.api.inference",
    "report": "fedrt.api.studies",
    "simulate": "fedrt.api.studies",
}

if TYPE_CHECKING:
    from fedrt.api.check import Check, CheckedScan, check
    from fedrt.api.inference import evaluate, predict
    from fedrt.api.studies import Run, demo, load_study, report, simulate
    from fedrt.client.inference.results import Evaluation, Prediction
    from fedrt.client.networks.spec import NetworkSpec
    from fedrt.shared.config.study import Study
    from fedrt.shared.errors import FedrtError
else:

    def __getattr__(name: str) -> object:
        """Import an exported name on first use, to keep the commands' startup fast."""
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module 'fedrt' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_EXPORT[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
