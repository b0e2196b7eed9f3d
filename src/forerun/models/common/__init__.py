"""Reading settings and tensors from model files, in the ways that families share."""
