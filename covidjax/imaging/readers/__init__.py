"""One module for each family of file formats. Each opens a file as a ``stack.Stack``."""
