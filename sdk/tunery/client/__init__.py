"""Talks to a server. It needs only httpx and pydantic."""
