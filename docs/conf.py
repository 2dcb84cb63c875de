"""Sphinx configuration. `make docs` builds the site, and runs every Python block of the Markdown pages."""

import inspect

import bayesda

project = "bayesda"
release = bayesda.__version__
extensions = ["myst_nb", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx_copybutton"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
templates_path = ["_templates"]
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

# Jupytext reads a Markdown page as a notebook, so the site shows the output of each example.
nb_custom_formats = {".md": ["jupytext.reads", {"fmt": "md"}]}
nb_execution_mode = "cache"
nb_execution_excludepatterns = ["*.ipynb"]  # `make notebooks` runs these
nb_execution_in_temp = True
nb_execution_timeout = 600
nb_execution_show_tb = True
nb_output_stderr = "warn"
nb_merge_streams = True

autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = "bayesda"
html_show_copyright = False
html_show_sourcelink = False


def skip_internal_member(app, what, name, member, skip, options):
    """Document a member only if it is a method with an example. The tests require one of every public method."""
    if what == "class":
        return skip or not (inspect.isroutine(member) and "Examples\n---" in (inspect.getdoc(member) or ""))


def setup(app):
    app.connect("autodoc-skip-member", skip_internal_member)
