"""Results as pages, files and tables for the terminal."""
