"""Files that covidjax writes: the cache, checkpoints and atomic outputs."""
