"""From a `Job` to the workers of this node."""
