"""Matrices, vectors and sensor tables from files, and results that last."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that reading a table does not wait for HDF5.
_HOMES = {
    "Result": "results",
    "Sensors": "sensor_table",
    "export_fields": "export",
    "load_result": "results",
    "read_matrix": "readers",
    "read_sensors": "sensor_table",
    "read_vector": "readers",
    "save_result": "results",
}

__all__ = list(_HOMES)

if TYPE_CHECKING:
    from matfree.io.export import export_fields as export_fields
    from matfree.io.readers import read_matrix as read_matrix
    from matfree.io.readers import read_vector as read_vector
    from matfree.io.results import Result as Result
    from matfree.io.results import load_result as load_result
    from matfree.io.results import save_result as save_result
    from matfree.io.sensor_table import Sensors as Sensors
    from matfree.io.sensor_table import read_sensors as read_sensors


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"matfree.io.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'matfree.io' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
