"""What each runtime loads: a table of data, and the verdicts that follow from it."""
