"""The parts of tools/synthetic_gguf.py: a file for each kind of model, and the writer."""
