"""Organ segmentation."""
