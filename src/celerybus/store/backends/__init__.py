"""All that differs from one kind of database to another.

A kind is a folder here with a `Backend` (`base.py`), a `Database` (`database.py`), a `HandlerConnection` and a
`Spelling`. `registry.py` lists the folders. Code outside uses only those interfaces, and never asks for a name.
"""
