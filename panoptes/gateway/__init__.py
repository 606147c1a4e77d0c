"""The engine, served as the providers' own APIs, for programs that know nothing of it."""
