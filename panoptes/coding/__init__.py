"""Stage 3: blind sheets out, typed rows back, and model coders."""
