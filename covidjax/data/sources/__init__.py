"""Dataset sources: manifests, class directories, feature tables, public datasets and phantoms."""
