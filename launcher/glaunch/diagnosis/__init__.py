"""Finding out which rank is at fault. A launch that goes well imports only `probes`."""
