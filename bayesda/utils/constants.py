"""Numeric constants that several packages use for the same purpose. Thresholds between algorithms are in `plan.py`."""

# The number of array elements in one block of a blocked computation: to bound memory, or to fit in the CPU cache.
BLOCK_SIZE = 2**19
CACHE_BLOCK_SIZE = 2**16
# The cost of one task, in units of (q + 10)^3 per q x q matrix operation. It takes about 20 ms, after which progress
# and Ctrl-C are handled.
TASK_COST = 3e7
# The size limit of the scatter matrices, and of a result.
MAX_ARRAY_BYTES = 2**31
# The iteration limit of an optimizer that normally stops by its own convergence test.
MAX_ITERATIONS = 100
# The tolerance of that test, in units whose statistical error is far larger: nats, standard deviations or rows.
CONVERGENCE_TOLERANCE = 1e-3

# The floor for a quantity of order 1 that may be zero, so that its reciprocal and logarithm are finite.
POSITIVE_FLOOR = 1e-12
# A variance of standardized data below this is treated as rounding error.
MIN_STANDARDIZED_VARIANCE = 1e-6

# A class with a lower probability, or a model with a lower weight, is ignored.
NEGLIGIBLE_PROBABILITY = 1e-4

# The size of a subsample that is used to test an assumption or to estimate a few parameters.
SUBSAMPLE_ROW_COUNT = 1000
# A check on the columns of a wide table reads at most this many, which bounds its cost.
SUBSAMPLE_COLUMN_COUNT = 200
# The size of a sample that is used to estimate an error rate or a loss. More rows would not usefully narrow it.
EVALUATION_ROW_COUNT = 20_000
# Fewer rows than this are not tested against an assumption. SciPy's kurtosis test requires 20.
MIN_TESTED_ROWS = 20
# With fewer rows than this, ties and patterns occur by chance, and a rate has an error of over 25 percentage points.
SMALL_SAMPLE_ROW_COUNT = 10

# PyMC's default number of draws per chain, and of warm-up draws.
DEFAULT_CHAIN_LENGTH = 1000
# A report that simulates an interval uses between these numbers of draws. They give a Monte Carlo error of 0.15 and
# 0.07 sd in its bounds.
MIN_REPORT_DRAW_COUNT, MAX_REPORT_DRAW_COUNT = 200, 1000
# Fewer draws than this cannot estimate an interval.
MIN_INTERVAL_DRAW_COUNT = 100
# The size to which optional ArviZ draws are thinned.
MAX_ARVIZ_BYTES = 2**27
# The number of items of a longer list or table that a message or summary displays.
MAX_DISPLAYED_ITEMS = 6

# The level of a test that is reported to the user, or that selects a method.
SIGNIFICANCE_LEVEL = 0.05
# The probability that a diagnostic flags data that satisfy its assumption.
FALSE_ALARM_RATE = 1e-3
# The pseudocount per outcome of Jeffreys' prior for proportions.
JEFFREYS_PSEUDOCOUNT = 0.5
# A variance with fewer degrees of freedom is determined by its prior.
MIN_VARIANCE_DF = 4
# The smallest integer degrees of freedom at which a Student t has a variance.
MIN_FINITE_VARIANCE_DF = 3
# The conventional degrees of freedom of a robust Student t.
ROBUST_NU = 4.0
