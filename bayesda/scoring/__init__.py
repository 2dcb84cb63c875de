"""Class densities of new rows: arrays in, arrays out."""
