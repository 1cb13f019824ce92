"""RMSNorm on the device. Private."""
