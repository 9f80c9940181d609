"""The programs that a game runs on the device."""
