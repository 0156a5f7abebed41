"""Launching and following jobs from Python."""
