"""The records that a coordinator and its sites exchange."""
