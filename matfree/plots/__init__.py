"""Figures. Each function draws on the Matplotlib axes that it is given, or on new ones, and returns them."""

from matfree.plots.canvas import save
from matfree.plots.curves import convergence, spectrum
from matfree.plots.decisions import design, path
from matfree.plots.frontier import frontier, tradeoff
from matfree.plots.maps import fields, sensors
from matfree.plots.scaling import scaling

__all__ = ["convergence", "design", "fields", "frontier", "path", "save", "scaling", "sensors", "spectrum", "tradeoff"]
