"""Saving and loading of models. docs/methods/file-format.md describes the format.

A model is serialized to a document of JSON values and arrays (`schema.py`), which is written to one file (`netcdf.py`).
The document of an older file is upgraded before it is read (`migrations/`).
"""
