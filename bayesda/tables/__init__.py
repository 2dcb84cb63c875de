"""Read the user's tables and labels: containers, column types, categorical levels and row alignment."""
