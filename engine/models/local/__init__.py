"""The embedded model, `local`: its llama.cpp server, and the download and conversion of its weights."""
