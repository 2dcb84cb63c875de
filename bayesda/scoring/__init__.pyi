from . import decisions as decisions
from . import discriminant_scores as discriminant_scores
from . import explanation as explanation
from . import intervals as intervals
from . import prediction_table as prediction_table
from . import probabilities as probabilities
from . import projection as projection
