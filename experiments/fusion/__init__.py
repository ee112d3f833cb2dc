"""The default method on the public datasets, for comparison with BLCov's published results."""
