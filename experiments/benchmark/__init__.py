"""Benchmarks of covidjax against baselines in other libraries, timed together in one run."""
