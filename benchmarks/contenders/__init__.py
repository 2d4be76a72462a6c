"""A file for each library. Each imports its library late, in the process that runs it."""
