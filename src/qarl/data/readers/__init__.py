"""One reader for each file format.

To add a format, write its reader here and give it a row in formats.py.
"""
