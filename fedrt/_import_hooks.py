"""Import hooks that work around defects in GDCM and MONAI.

GDCM imports a user's `dl` directory or module as Python 2's `dl`. MONAI 1.6.2 needs
`torch.jit.interface`, which torch 2.16 removed.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

_PYTHON_2_MODULE_NAMES = ("dl", "DLFCN")


class GdcmImportHook:
    """A `sys.meta_path` finder, since pydicom imports GDCM, and MONAI imports pydicom."""

    @staticmethod
    def find_spec(module_name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(module_name) if module_name == "gdcm" else None
        if spec and spec.origin:
            spec.loader = _GdcmLoader(module_name, spec.origin)
        return spec


class _GdcmLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        user_modules = {
            name: sys.modules[name] for name in _PYTHON_2_MODULE_NAMES if name in sys.modules
        }
        # An entry of None makes the import raise `ImportError`, which GDCM expects.
        sys.modules.update(dict.fromkeys(_PYTHON_2_MODULE_NAMES))  # type: ignore[arg-type]
        try:
            super().exec_module(module)
        finally:
            for name in _PYTHON_2_MODULE_NAMES:
                del sys.modules[name]
            sys.modules.update(user_modules)


class MonaiImportHook:
    """A `sys.meta_path` finder that defines the decorator as the identity before MONAI loads.

    A hook also covers a user's module that imports MONAI, while `import fedrt` loads no torch.
    """

    @staticmethod
    def find_spec(module_name: str, *_: object) -> None:
        if module_name == "monai" and find_spec("torch"):
            vars(import_module("torch.jit")).setdefault("interface", lambda cls: cls)
