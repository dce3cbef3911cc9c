"""Everything that a site's database holds, read without the bus's own list of tables."""

import re
import subprocess

from sqlalchemy import inspect, text


def places(site, *words):
    """The columns, and on SQLite the files, that have any of the words, which are patterns in lower case."""
    return _in_columns(site, words) | _in_files(site, words)


def _in_columns(site, words):
    with site.engine.connect() as connection:
        return {
            f"{table}.{column}"
            for table in inspect(connection).get_table_names()
            for row in connection.execute(text(f"SELECT * FROM {table}")).mappings()
            for column, value in row.items()
            if any(re.search(word, str(value).lower()) for word in words)
        }


def _in_files(site, words):
    files = [*site.folder.glob("shop.db*"), *site.folder.glob("broker.db*")]
    # Closing a file in this process would drop the locks that its connections hold on it.
    read = {file.name: subprocess.run(["cat", file], capture_output=True, check=False).stdout for file in files}
    return {name for name, content in read.items() if any(re.search(word.encode(), content.lower()) for word in words)}
