"""Placeholder."""


def tables(t: dict) -> dict:
    """None yet."""
    return {}
