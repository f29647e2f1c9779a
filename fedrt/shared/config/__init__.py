"""Study configuration: the study file, its presets and the plan."""
