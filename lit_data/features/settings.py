"""TEMPORARY."""

from lit_data.features.store import SETTINGS_NAME as SETTINGS_NAME
from lit_data.features.store import StoreSettings

Settings = StoreSettings
