"""Persistent stores that several packages read."""
