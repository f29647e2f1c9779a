"""Translation of cone-beam CT to synthetic CT."""
