"""Rebuilding what a stored run did, as data that the terminal and the web page both render."""
