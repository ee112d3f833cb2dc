"""Reproductions of the papers, and benchmarks. Run them from a checkout with ``python -m``."""
