"""The coordinator: it plans, schedules, averages and reports, and never sees a patient."""
