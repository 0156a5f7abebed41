"""What `glaunch plugins new` writes."""
