"""What `sample.py` is made of: actions, costs, and each harness's layout."""
