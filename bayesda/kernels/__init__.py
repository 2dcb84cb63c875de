"""Inner loops compiled by numba. Import them inside the functions that call them, because numba is slow to load."""
