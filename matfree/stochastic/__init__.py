"""Estimates with error bars."""
