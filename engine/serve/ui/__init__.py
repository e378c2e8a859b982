"""The web page. Python computes everything that it displays, and the scripts in `page/` only render that."""
