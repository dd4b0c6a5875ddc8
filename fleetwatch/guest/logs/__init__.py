"""Pure parsers of log text. They take a line at a time, and their memory is bounded."""
