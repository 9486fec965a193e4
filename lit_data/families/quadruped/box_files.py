"""The former place of `parse_box`."""  # TEMPORARY

from lit_data.families.quadruped.files import parse_box as parse_box
