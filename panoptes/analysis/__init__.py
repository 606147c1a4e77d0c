"""From a study's answers and codes to its report. `docs/statistics.md` has the methods.

`data` reads a study into arrays, `stats` turns those into tables of estimates, and `report` puts
the tables into words, figures and files. Imports run in that order.
"""
