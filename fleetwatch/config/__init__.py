"""From a TOML file to validated, frozen settings."""
