"""A package, since an installed dependency has one of this name that would otherwise win."""
