"""The results as sentences, tables, figures and one page."""
