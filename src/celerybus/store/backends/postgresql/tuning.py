"""PostgreSQL's settings that the engine changes, each for one transaction only, so that poolers are safe."""


def _set_local(**settings: str) -> str:
    return "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())


# Our tables swing between empty and huge faster than statistics follow, and every statement of ours has its index.
# With scans discouraged, one that cannot be avoided looks so costly that JIT would compile it, so JIT is off too.
_NO_SCANS = {"enable_seqscan": "off", "jit": "off"}
# A managed host sets timeouts with an application's requests in mind.
_NO_TIMEOUTS = {"statement_timeout": "0", "lock_timeout": "0"}

IN_HANDLER = _NO_SCANS | _NO_TIMEOUTS

_OWN = _NO_SCANS | {"enable_bitmapscan": "off", "enable_sort": "off", "TimeZone": "UTC", "statement_timeout": "0"}

# These timeouts keep a process that is frozen, or whose GIL a handler keeps, from holding up the others.
OWN_TRANSACTION = _set_local(**_OWN, lock_timeout="5s", idle_in_transaction_session_timeout="8s").encode()
_CONTENDED = _OWN | {"lock_timeout": "5s", "idle_in_transaction_session_timeout": "3s"}
CONTENDED = _set_local(**_CONTENDED).encode()
CONTENDED_NOT_DURABLE = _set_local(**_CONTENDED, synchronous_commit="off").encode()

UNHURRIED = (
    _set_local(**_NO_TIMEOUTS, idle_in_transaction_session_timeout="0", TimeZone="UTC")
    # PostgreSQL has this one from version 17.
    + ", CASE WHEN current_setting('transaction_timeout', true) != '0' "
    "THEN set_config('transaction_timeout', '0', true) END"
).encode()

PREFER_INDEXES = _set_local(**_NO_SCANS, enable_bitmapscan="off")
