from user_settings import user_settings  # noqa: F401
