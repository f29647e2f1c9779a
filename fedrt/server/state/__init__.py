"""Persisted run state: checkpoints, status and results."""
