"""Tells the operator's endpoints of jobs that have ended, as Standard Webhooks specifies."""
