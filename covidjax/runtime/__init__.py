"""Process-level services: multi-host collectives, parallel file processing and progress bars."""
