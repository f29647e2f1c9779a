"""The types and functions from which strategies are built."""
