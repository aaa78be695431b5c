"""Thin wrappers over Linux. No policy lives here."""

from shmarray._os.files import File as File
