"""Tables, migrations, every SQL statement, and every difference between SQLite and PostgreSQL."""
