"""Custom network loading, and utilities for torch modules."""
