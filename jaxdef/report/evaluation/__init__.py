"""The report of `jaxdef evaluate`.

An evaluation is a list of cells, one for each pair of a model and a threat, and a single run is a
grid of one cell. Each cell gets the same tables and plots. A larger grid also gets a summary
across its cells, which takes their place at the top of the report.

To add a column to the table of attacks, add an entry to `COLUMNS` in `columns.py`.
"""
