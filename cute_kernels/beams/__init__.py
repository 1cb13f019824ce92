"""Beam finalisation on the device. Private."""
