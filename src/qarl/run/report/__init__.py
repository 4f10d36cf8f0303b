"""report.html: one page about a run, or several. Python chooses what it shows, and the scripts in assets/ draw it."""
