"""The HTTP API and the viewer of a loaded model."""
