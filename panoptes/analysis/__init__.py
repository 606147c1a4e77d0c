"""From a study's answers and codes to its report. The manual's Statistics has the methods.

`dataset` reads a study into arrays, and `frame` gives every planned answer a row. `correction`
scores those, `effects` and `rates` estimate, `evidence` judges each sentence, and `sentences` words
it. `page` and `files` write the report. Imports run in that order.
"""
