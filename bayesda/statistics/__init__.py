"""Class statistics (counts, means and scatter matrices), and the standardized feature space."""
