"""The front end: command line, HTTP protocols and text."""
