"""Array helpers, shared constants, messages, threads and the progress bar."""
