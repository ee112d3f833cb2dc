"""Classification metrics, their confidence intervals and paired tests, in NumPy."""
