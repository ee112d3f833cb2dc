"""Decoding and preprocessing of one scan."""
