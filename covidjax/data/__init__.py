"""Datasets: loading, validation, duplicate detection and splits."""
