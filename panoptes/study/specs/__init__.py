"""Reading specs: TOML files and the templates in them."""
