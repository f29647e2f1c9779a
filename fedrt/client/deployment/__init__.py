"""The deployed site: its enrollment, study approvals and daemon."""
