"""Stage 1: from factors to vignettes, and the calls that they make."""
