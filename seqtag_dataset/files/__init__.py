"""Finding, opening and safely writing files."""
