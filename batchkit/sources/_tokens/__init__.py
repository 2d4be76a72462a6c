"""``Tokens``, and the files and sources that it cuts its rows from."""
