"""A stand-in for AutoDL on loopback, for the tests and for trying the provider without an account."""
