"""Expert routing on the device. Private."""
