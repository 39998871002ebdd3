"""Turns the numbers in the result files into tables and plots."""
