"""Checks and timings of covidjax on an accelerator. They run offline, on synthetic inputs."""
