"""The settings, their parsers, and other engines' spellings of them."""
