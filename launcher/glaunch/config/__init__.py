"""Flags, variables and files in; a validated `Job` out."""
