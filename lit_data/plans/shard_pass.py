# TEMPORARY
"""Former names."""

from lit_data.plans.windows import default_window as default_window
