"""The pixel work in plain torch, for many images at once and on any device.

Nothing here reads a tensor's values, which would make the host wait for the device. Nor is there a
matrix product or a convolution, whose precision the user's settings would lower.
"""
