"""The Bayes risk of each template, by dense algebra that uses neither matfree nor the template's library."""

import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.spatial import Delaunay

TEMPLATES = Path(__file__).resolve().parent.parent / "drivers" / "templates"


def printed_risk(output):
    """The first number that a template prints."""
    return float(re.search(r"\d+\.?\d*(e[-+]?\d+)?", output).group())


def risk(F, precision, noise_std, mass):
    return np.trace(np.linalg.solve(F.T @ F / noise_std**2 + precision, mass))


def linear_elements(nodes, triangles, points):
    """Stiffness, mass, the mass of the boundary, and interpolation at `points`."""
    stiffness, mass, rim = np.zeros((3, len(nodes), len(nodes)))
    sensors = np.zeros((len(points), len(nodes)))
    for corners in triangles:
        affine = np.column_stack([np.ones(3), nodes[corners]])
        hats, area = np.linalg.inv(affine), abs(np.linalg.det(affine)) / 2
        stiffness[np.ix_(corners, corners)] += area * hats[1:].T @ hats[1:]
        mass[np.ix_(corners, corners)] += area * (1 + np.eye(3)) / 12
        values = hats[0] + points @ hats[1:]
        inside = values.min(axis=1) > -1e-12
        sensors[np.ix_(inside, corners)] = values[inside]
    for edge, sides in Counter(edge for corners in triangles for edge in combinations(sorted(corners), 2)).items():
        if sides == 1:
            rim[np.ix_(edge, edge)] += np.linalg.norm(nodes[edge[0]] - nodes[edge[1]]) * (1 + np.eye(2)) / 6
    return stiffness, mass, rim, sensors


def elliptic(stiffness, mass):
    return (0.1 * stiffness + mass) @ np.linalg.solve(mass, 0.1 * stiffness + mass)


def linear_operator(size=500):
    slope, mass = np.diff(np.eye(size), axis=0), np.eye(size) / size
    return risk(np.tri(size)[4::5] / size, size * slope.T @ slope + 25 * mass, 1e-3, mass)


def pylops_operator(size=32):
    line, slope = np.eye(size), np.diff(np.eye(size), axis=0)
    blur = np.kron(line, 0.5 * line + 0.3 * np.eye(size, k=-1) + 0.2 * np.eye(size, k=-2))
    roughness = np.kron(line, slope.T @ slope) + np.kron(slope.T @ slope, line)
    return risk(blur[::2], np.eye(size**2) + 10 * roughness, 0.05, np.eye(size**2))


def skfem_mesh(size=30):
    def spiral(count):
        points = np.sqrt((np.arange(count) + 0.5) / count) * np.exp(2.4j * np.arange(count))
        return np.column_stack([points.real, points.imag])

    nodes = spiral(size**2)
    stiffness, mass, rim, sensors = linear_elements(nodes, Delaunay(nodes).simplices, 0.8 * spiral(12))
    return risk(sensors @ np.linalg.solve(stiffness + 5 * rim, mass), elliptic(stiffness, mass), 1e-3, mass)


def petsc_shell(size=200):
    upwind = np.eye(size) - np.eye(size, k=-1)
    second = upwind + upwind.T
    F = np.linalg.inv(0.05 * size**2 * second + size * upwind)[5::10][: size // 10]
    return risk(F, size * second, 0.01, np.eye(size) / size)


def dolfinx_heat(size=32):
    nodes = np.indices((size, size)).reshape(2, -1).T / (size - 1)
    lower_left = np.arange(size**2).reshape(size, size)[:-1, :-1].ravel()
    triangles = [[corner, corner + side, corner + size + 1] for corner in lower_left for side in (1, size)]
    points = np.array([(x, y) for x in (0.2, 0.5, 0.8) for y in (0.15, 0.45, 0.75)])
    stiffness, mass, _, sensors = linear_elements(nodes, triangles, points)
    step = np.linalg.solve(mass + 0.002 * stiffness, mass)
    histories = [sensors := sensors @ step for _ in range(6)]
    return risk(np.vstack(histories[1::2]), elliptic(stiffness, mass), 0.01, mass)
