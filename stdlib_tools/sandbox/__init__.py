"""The operating system's sandbox for `std/shell`, built on bubblewrap."""
