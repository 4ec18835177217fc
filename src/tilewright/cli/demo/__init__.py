"""`tilewright demo`: three filter layers over a photo."""
