"""Weights, model files and model cards."""
