"""For providers: what travels to a node, and getting it there over SSH."""
