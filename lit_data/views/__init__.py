"""A sample's pixel work as data, and the two executors that do it: in a worker, or on a device."""
