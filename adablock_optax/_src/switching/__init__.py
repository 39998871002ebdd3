"""Moves a running job's state to another optimizer."""
