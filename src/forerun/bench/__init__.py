"""Measurements, made through the same engine as `forerun run`."""
