"""Building blocks for PDE forward maps, and the built-in models."""

from matfree.models.sensors import grid_sensors, mesh_sensors
from matfree.models.stacking import stack
from matfree.models.steady import Steady
from matfree.models.stepping import TimeStepping

__all__ = ["Steady", "TimeStepping", "grid_sensors", "mesh_sensors", "stack"]
