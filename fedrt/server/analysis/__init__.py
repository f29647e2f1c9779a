"""Statistics, verdicts and recommendations, computed from site summaries."""
