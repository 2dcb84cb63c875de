from . import plots as plots
from . import theory as theory
from .estimators.lda_qda import BayesianLDA as BayesianLDA
from .estimators.lda_qda import BayesianQDA as BayesianQDA
from .estimators.pymc_classifier import PyMCClassifier as PyMCClassifier
from .estimators.rda import BayesianRDA as BayesianRDA
from .evaluation.feature_selection import Selection as Selection
from .evaluation.loo import LeaveOneOut as LeaveOneOut
from .evaluation.metrics import Evaluation as Evaluation
from .functions import compare as compare
from .functions import evaluate as evaluate
from .functions import from_posterior as from_posterior
from .functions import load as load
from .functions import select_features as select_features
from .latent.class_statistics import ClassStatistics as ClassStatistics
from .priors.horseshoe import Horseshoe as Horseshoe
from .priors.inverse_wishart import InverseWishart as InverseWishart
from .priors.jeffreys import Jeffreys as Jeffreys
from .priors.lkj import LKJ as LKJ
from .priors.means import NormalMeans as NormalMeans
from .priors.proportions import Dirichlet as Dirichlet
from .priors.scales import LogNormal as LogNormal
from .priors.student_t import StudentT as StudentT
from .reports.summary import Summary as Summary
from .utils.messages import DataWarning as DataWarning
from .utils.messages import MonteCarloWarning as MonteCarloWarning

__version__: str
