"""Numerical building blocks: pure functions of arrays."""
