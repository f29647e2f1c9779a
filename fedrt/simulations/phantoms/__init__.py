"""Generate phantom sites, to run a study without patient data."""
