"""Thin wrappers over Linux. No policy lives here."""
