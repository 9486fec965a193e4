# TEMPORARY
"""Former names."""

from lit_data.views.pixel_work import as_array as as_array
from lit_data.views.pixel_work import finished as finished
from lit_data.views.pixel_work import rendered as rendered
from lit_data.views.pixel_work import resized as resized
from lit_data.views.pixel_work import write as write
