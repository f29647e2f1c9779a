"""All that leaves a site: egress, disclosure control and the audit log."""
