"""A stand-in provider over HTTP. It shares no code with the clients, so bugs cannot cancel."""
