"""RWKV-7's WKV recurrence on the device. Private."""
