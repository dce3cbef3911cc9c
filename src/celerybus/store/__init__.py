"""Tables, migrations and every SQL statement. What differs by database is in `backends`."""
