"""Support for other libraries. Each part is loaded only once the user has imported its library."""
