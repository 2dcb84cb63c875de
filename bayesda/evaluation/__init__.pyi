from . import comparison as comparison
from . import external_classifiers as external_classifiers
from . import feature_selection as feature_selection
from . import held_out as held_out
from . import labeled_scores as labeled_scores
from . import loo as loo
from . import metrics as metrics
