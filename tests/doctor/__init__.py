"""`glaunch doctor`."""
