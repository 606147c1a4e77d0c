"""One module per command. Each parses, calls the API and prints."""
