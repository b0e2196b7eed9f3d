"""Block drafters: DSpark, and DFlash, which is DSpark without its two extra heads."""
