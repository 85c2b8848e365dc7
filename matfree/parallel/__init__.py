"""Ranks, the rows that they own, and everything that crosses between them."""
