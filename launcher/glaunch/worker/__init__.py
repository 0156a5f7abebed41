"""What runs inside a worker. It and all that it imports use only the standard library, on Python 3.8."""
