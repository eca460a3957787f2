"""report.html, of a run or a sweep. It is made from the folder's files alone, without torch."""
