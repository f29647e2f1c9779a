"""Handling of the coordinator's requests at a site."""
