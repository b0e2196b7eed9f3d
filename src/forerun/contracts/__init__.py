"""The contracts between the layers, and the plain data that crosses them."""
