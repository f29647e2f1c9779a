"""The adapter to Flower's Fleet protocol: the only importer of Flower's private modules."""
