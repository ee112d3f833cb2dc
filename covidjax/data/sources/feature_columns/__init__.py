"""The columns of a feature table: parsing them, and deciding which ones are features."""
