"""Label sheets: from a file, through a table of text cells, to a dataset."""
