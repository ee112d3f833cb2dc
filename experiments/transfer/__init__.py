"""How well a model that was trained on one source classifies the scans of another."""
