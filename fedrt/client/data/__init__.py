"""Image and contour I/O."""
