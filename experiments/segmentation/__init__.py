"""Training and evaluation of the lung segmenter."""
