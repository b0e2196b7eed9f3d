"""EAGLE-3 drafters: one layer that reads several of the target's, and guesses a token at a time."""
