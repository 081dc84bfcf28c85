"""The built-in studies: TOML files like a user's own."""
