"""The deployed coordinator: its state directory, certificates, site registry and daemon."""
