"""`glaunch doctor`: what would stop or slow a job."""
