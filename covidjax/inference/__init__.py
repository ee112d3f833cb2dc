"""The trained model: prediction, calibration, heat maps and serialization."""
