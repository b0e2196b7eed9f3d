"""The kernels' source. Only the compiler process imports this package; see `library.py`."""
