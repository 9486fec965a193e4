# TEMPORARY
"""Former names."""

from lit_data.views.pixel_work import OUTSIDE_LEVEL as OUTSIDE_LEVEL
from lit_data.views.pixel_work import Deferred as Deferred
from lit_data.views.pixel_work import Degraded as Degraded
from lit_data.views.pixel_work import MaskDistances as MaskDistances
from lit_data.views.pixel_work import Segment as Segment
from lit_data.views.pixel_work import View as View
from lit_data.views.pixel_work import Views as Views
from lit_data.views.pixel_work import covering as covering
from lit_data.views.pixel_work import distinct_views as distinct_views
from lit_data.views.pixel_work import is_encoded as is_encoded
from lit_data.views.pixel_work import letterboxed as letterboxed
from lit_data.views.pixel_work import letterboxed_crops as letterboxed_crops
