"""Simulated coverage of the confidence intervals, and level of the paired tests."""
