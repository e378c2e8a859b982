"""Running a machine once for each row of a data file."""
