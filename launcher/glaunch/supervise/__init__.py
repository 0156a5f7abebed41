"""Carrying out a plan: start the workers, watch them, stop them, restart them."""
