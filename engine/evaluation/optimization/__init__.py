"""Searching for a better version of a machine, for `engine optimize`."""
