"""The parts that model families share. A part's *spec* lists its tensors and state, and builds it."""
