"""BayesianRDA: closed-form models between LDA, QDA and their diagonal forms, calibrated and stacked.

Friedman (1989) selected one pooling and one shrinkage value by cross-validation. Here each combination defines a
posterior, and their predictions are mixed by stacking (Yao, Vehtari, Simpson and Gelman, 2018).
"""
