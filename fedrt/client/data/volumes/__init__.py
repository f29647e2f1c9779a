"""Scans stored as NIfTI, NRRD or MHA files."""
