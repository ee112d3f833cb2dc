"""Selection of the scans among the files of a directory tree or a hospital export."""
