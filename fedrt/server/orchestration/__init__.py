"""Study execution: planning, arm scheduling, rounds and requests to sites."""
