"""Redaction of secrets from everything that is shown, stored or sent to a model."""
