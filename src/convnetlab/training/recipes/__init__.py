"""The built-in recipes: TOML files like a user's own."""
