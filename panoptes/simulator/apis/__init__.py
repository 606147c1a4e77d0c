"""One module for each API that the simulator speaks."""
