"""What the coordinator and the sites agree on."""
