"""The Django app. With it in INSTALLED_APPS, the bus uses the database and the transactions of the ORM."""
