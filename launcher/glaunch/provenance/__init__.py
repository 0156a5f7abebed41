"""Recording what a run is made of, and making it again."""
