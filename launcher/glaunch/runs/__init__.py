"""Run records: writing, reading and removing them."""
