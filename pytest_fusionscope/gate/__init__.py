"""Rules for committed files. Imports neither pandas nor pytest."""
