"""This release's number. A bundle holds only for the release that made it."""

VERSION = "0.1.0"
