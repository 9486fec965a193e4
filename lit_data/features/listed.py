"""TEMPORARY."""

from lit_data.family import Inventory as Inventory
from lit_data.family import SplitDescription

Listing = SplitDescription
