"""A sample's pixel work as data, and the two ways to do it: in a worker, or on a device."""
