"""Cross-validation, testing of saved models, and the dataset audit."""
