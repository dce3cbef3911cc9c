"""Django tells an app of migrations only if it has this module. The tables of the bus are not models."""
