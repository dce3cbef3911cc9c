"""Finding the end of a transaction in a handler's SQL."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus.store.backends.scanning import effects_of

HARMLESS = {
    True: [
        "SELECT [a; COMMIT], `b; END`, 'c\\'",
        "CREATE TEMP TRIGGER t AFTER INSERT ON a BEGIN SELECT CASE WHEN 1 THEN 2 END; DELETE FROM b; END",
        "/* /* */ SELECT 1",
        "ROLLBACK TRANSACTION TO SAVEPOINT a",
    ],
    False: [
        "DO $$ BEGIN PERFORM 1; END $$",
        "SELECT $a$ $$; COMMIT; $a$, a$b$, $1",
        "SELECT E'\\'; COMMIT', date'\\', x[1]",
        "/* /* */ ; COMMIT */ SELECT 1",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
        "CREATE PROCEDURE p() BEGIN ATOMIC END",
        "CREATE TRIGGER t AFTER INSERT ON a EXECUTE FUNCTION f()",
        "PREPARE transaction AS SELECT 1",
    ],
}
ON_BOTH = ["SELECT 'it''s; COMMIT', \"a; END\"", "SELECT 1 -- ; COMMIT\n", "rollback to a", "SELECT commit FROM t", ""]
ENDINGS = ["COMMIT", "commit and chain", "/**/End", "ABORT", "-- x\nROLLBACK WORK", "PREPARE TRANSACTION 'x'"]


@pytest.mark.parametrize("on_sqlite", [True, False])
@given(data=st.data())
def test_an_ending_is_found_among_any_statements_and_only_where_there_is_one(on_sqlite, data):
    statements = data.draw(st.lists(st.sampled_from(HARMLESS[on_sqlite] + ON_BOTH), max_size=4))
    assert effects_of(";".join(statements), on_sqlite=on_sqlite).ending is None
    statements.insert(data.draw(st.integers(0, len(statements))), data.draw(st.sampled_from(ENDINGS)))
    assert effects_of(";".join(statements), on_sqlite=on_sqlite).ending


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("WITH a AS (SELECT 'insert') SELECT replace(x, 'a', 'b') FROM a", False),
        ("WITH a AS (SELECT 1) REPLACE INTO b SELECT * FROM a", True),
        ("PRAGMA table_info(a)", False),
        ("PRAGMA user_version = 3", True),
    ],
)
def test_only_a_write_takes_sqlites_lock(sql, writes):
    assert effects_of(sql, on_sqlite=True).writes == writes
