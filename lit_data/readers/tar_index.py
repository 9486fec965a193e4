"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.tar import Member as Member
from lit_data.readers.tar import TarSample as TarSample
from lit_data.readers.tar import TarIndex as TarIndex
from lit_data.readers.tar import plain_name as plain_name
from lit_data.readers.tar import scan_tar as scan_tar
