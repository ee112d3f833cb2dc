"""Lung segmentation of chest X-rays and CT slices, with the weights that ship in this package."""
