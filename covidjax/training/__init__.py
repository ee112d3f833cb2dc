"""Training of backbones and heads, and hyperparameter search."""
