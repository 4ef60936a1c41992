"""Tells the operator's endpoints of ended jobs and moved releases, by Standard Webhooks."""
