"""Optional dependencies: importing one that is missing names the extra that installs it."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module_name: str, extra: str) -> ModuleType:
    """Import a module that comes with `extra`. One that is installed but broken raises its own error."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"this part of hijax_params needs {module_name}, which is not installed. It comes with the extra "
            f'{extra!r}: run `pip install ".[{extra}]"` in a clone of hijax_params.',
            name=error.name,
        ) from error
