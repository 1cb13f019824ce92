"""Paged decode attention on the device. Private."""
