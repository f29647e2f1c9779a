"""The commands. Each imports its side only when it runs."""
