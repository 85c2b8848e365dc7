"""Krylov methods and orthogonalization, on any `Operator`."""
