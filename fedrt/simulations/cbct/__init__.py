"""Simulate cone-beam CT from CT."""
