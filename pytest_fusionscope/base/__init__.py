"""Vocabulary that every layer shares. Imports neither pandas nor pytest."""
