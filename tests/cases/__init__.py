"""Seeded generators of calls, and the comparisons that many tests share."""
