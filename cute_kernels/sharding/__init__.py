"""Merging attention over shards, on the device. Private."""
