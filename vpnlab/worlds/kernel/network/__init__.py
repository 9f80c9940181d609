"""The links of a world, and the hosts around the device."""
