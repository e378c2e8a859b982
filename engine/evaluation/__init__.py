"""Scoring a machine on a data set, and comparing variants of it."""
