"""What every plugin of a kind must do, as test classes to inherit from."""
